from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim

import frostfold
from sample_models import build
from tests.support import Model, randn, save


@pytest.fixture
def loaded(tmp_path):
    model = Model(lambda m, x, y: x * y + m.count.add_(1), count=torch.zeros(()))
    rows = Dim("rows", min=3, max=8)
    return frostfold.load(save(tmp_path, model, randn(4, 2), randn(4, 1), dynamic=[{0: rows}, {0: rows}]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((randn(9, 2), randn(9, 1)), "between 3 and 8"),
        ((randn(2, 2), randn(2, 1)), "between 3 and 8"),
        ((randn(4, 2), randn(5, 1)), "must be 4"),
        ((randn(4, 2), randn(4, 2)), "must be 1"),
        ((randn(4, 2), randn(4)), "2 dimensions"),
        ((randn(4, 2), 3), "tensor"),
        ((randn(4, 2),), "called as"),
    ],
)
def test_inputs_that_were_not_exported_for_are_refused(loaded, inputs, message):
    loaded(randn(4, 2), randn(4, 1))
    with pytest.raises(frostfold.InputRejected, match=message):
        loaded(*inputs)


def test_state_can_be_read_and_reset_and_never_reaches_the_file(loaded, tmp_path):
    inputs = torch.zeros(3, 2), torch.zeros(3, 1)
    assert [float(loaded(*inputs)[0, 0]) for _ in range(2)] == [1, 2]
    assert frostfold.load(tmp_path / "model.pt2").count == 0
    loaded.load_state_dict({"count": torch.tensor(10.0)})
    assert loaded(*inputs)[0, 0] == 11


def test_a_conversion_is_refused_rather_than_ignored(loaded):
    assert loaded.to("cpu").float().eval() is loaded
    with pytest.raises(RuntimeError, match="keeps the device"):
        loaded.half()


def test_calls_from_several_threads(tmp_path, onednn_wins):
    sample = build("demo")
    frostfold.optimize(sample.export(), tmp_path / "out.pt2", target="cpu", verify=False)
    module, images = frostfold.load(tmp_path / "out.pt2"), [randn(1 + n % 3, 3, 32, 32) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(frostfold.load, [tmp_path / "out.pt2"] * 8))) == 8
        outputs = list(pool.map(lambda image: module(image=image), images))
    torch.testing.assert_close(outputs, [sample.module(image).detach() for image in images])
