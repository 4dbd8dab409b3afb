import pytest
import torch
from torch.export import Dim

import frostfold
from tests.support import Model, export, ops, optimized, randn

DYNAMIC = [{0: Dim("batch", max=8), 1: 2 * Dim("half", min=3, max=16)}]


def model():
    def body(m, x):
        y = x + torch.arange(x.shape[1]).sin()
        return torch.cond(y.sum() > 0, lambda t: t * t.shape[1], torch.cos, (y,))

    return Model(body)


@pytest.mark.parametrize("pin", ["inputs_0.1=10", "inputs_0[1]=10", {"inputs_0.shape[1]": 10}])
def test_a_pinned_size_folds_and_the_others_stay_dynamic(pin):
    calls = [(randn(batch, 10) + sign,) for batch, sign in ((1, 1), (5, -1))]
    report = optimized(model(), randn(2, 8), dynamic=DYNAMIC, pin=pin, calls=calls)
    assert "arange" not in ops(report)
    assert report.after.inputs[0].shape[1] == 10


def test_a_pinned_program_verifies_and_refuses_other_sizes(tmp_path):
    program = export(model(), randn(2, 8), dynamic=DYNAMIC)
    result = frostfold.optimize(program, tmp_path / "out.pt2", pin=["inputs_0.1=10", "inputs_0.0=1"])
    assert result.report.verification.passed
    with pytest.raises(AssertionError, match="10"):
        torch.export.load(tmp_path / "out.pt2").module()(randn(1, 8))


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("inputs_0.1=9", "must be"),
        ("inputs_0.0=9", "between"),
        ("length=8", r"are inputs_0.0, inputs_0.1"),
        ("x", "DIM=N"),
    ],
)
def test_a_bad_pin_is_named(pin, message):
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.optimize(export(model(), randn(2, 8), dynamic=DYNAMIC), pin=pin)
