import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.export import Dim

import frostfold
from frostfold.verification.compare import relative_error
from tests.precision.models import error, mlp, precisions, tokens
from tests.support import export, randn, save


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_the_budget_binds_every_mode(lowered, tmp_path, precision):
    with pytest.raises(frostfold.VerificationFailed, match="--max-error is 1e-05"):
        lowered(mlp(), tokens, precision, max_error=1e-5)
    assert not list(tmp_path.glob("out*"))


def test_verify_holds_a_lowered_file_to_its_own_budget(lowered, tmp_path):
    lowered(mlp(), tokens, "int8")
    files = tmp_path / "model.pt2", tmp_path / "out.pt2"
    assert frostfold.verify(*files).tolerance == 0.05
    assert frostfold.verify(*files)
    assert not frostfold.verify(*files, max_error=1e-4)


@pytest.mark.parametrize(
    ("sizes", "dynamic", "held_out"),
    [
        ((4, 2, 12, 64), None, ["[3]"]),
        ((8, 12, 64), None, ["[6:8]"]),
        ((8, 12, 64), [{0: Dim("n")}], ["[4:8]"]),
        ((2, 12, 64), None, []),
    ],
)
def test_one_file_may_hold_several_inputs(tmp_path, sizes, dynamic, held_out):
    save_file({"inputs_0": randn(sizes)}, tmp_path / "all")
    report = frostfold.preview(export(mlp(), tokens(), dynamic=dynamic), precision="int8", inputs=tmp_path / "all")
    assert report.precision.held_out == [f"all{part}" for part in held_out]
    assert bool(report.warnings) == (not held_out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, r'save_file\(\{"inputs_0"'),
        ({"precision": "auto"}, "needs real inputs"),
        ({"precision": "bf16", "exact": True}, "keeps every bit"),
        ({"precision": "int4"}, "takes original"),
        ({"precision": "bf16", "max_error": math.nan}, "above zero"),
        ({"max_error": 0.1}, "Pass --precision"),
        ({"precision": "bf16", "observer": "clipping"}, "serves --precision int8"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.optimize(export(mlp(), tokens()), **options)


def test_weights_that_can_change_are_refused():
    with pytest.raises(frostfold.UnusableInput, match="one set of weights"):
        frostfold.freeze(mlp(), (tokens(),), precision="bf16")
    with pytest.raises(frostfold.UnusableInput, match="one set of weights"):
        frostfold.split(export(mlp(), tokens()), precision="bf16")


def test_observe_calibrate_convert(tmp_path, saved_inputs):
    model, x = mlp(), tokens()
    observed = frostfold.observe(save(tmp_path, model, x), observer="clipping", target="cpu")
    held_out = saved_inputs(tokens, 2, "held-out")
    with pytest.raises(frostfold.UnusableInput, match="seen nothing"):
        frostfold.convert(observed, inputs=held_out)
    observed(tokens())
    frostfold.calibrate(observed, saved_inputs(tokens, 3))
    assert [observer.count for observer in observed.observers.values()] == [4 * 24] * 2
    report = frostfold.convert(observed, tmp_path / "out.pt2", inputs=held_out).report
    assert precisions(report) == {"up": "int8", "down": "int8"}
    assert report.verification.cases == report.precision.held_out == ["0.safetensors", "1.safetensors"]
    assert error(frostfold.load(tmp_path / "out.pt2")(x), model(x).detach()) < 0.02


def test_the_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/precision.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert (tmp_path / "int8.pt2").exists()


@pytest.mark.parametrize(
    ("expected", "actual", "wanted"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([3.0, 4.0, -1e9, -math.inf, math.nan], [3.0, 4.5, -1e9, -math.inf, math.nan], 0.1),
        ([3.0, math.nan], [3.0, 0.0], math.inf),
        ([3.0, 4.0], [3.0, math.nan], math.inf),
        ([0.0], [0.0], 0),
        ([0.0], [1.0], math.inf),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.25),
    ],
)
def test_relative_error(expected, actual, wanted):
    assert relative_error(torch.tensor(expected), torch.tensor(actual)) == pytest.approx(wanted)
