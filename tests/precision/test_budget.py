import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.precision.observers import Clipping, MinMax
from frostfold.precision.sensitivity import Sensitivity
from frostfold.runtime.onednn.low_precision import is_native
from frostfold.targets import tuning
from frostfold.verification.compare import relative_error
from tests.precision.models import KINDS, error, mlp, precisions, tokens
from tests.support import Model, export, needs_onednn, randn, save


def two_paths():
    """The output hardly depends on one layer, and wholly on the other.

    A processor without VNNI or bf16 rounds only the weights. The large diagonal makes int8's weights coarse, so that
    on any processor the loud layer costs about 0.017 in int8, and at most 0.003 in bf16.
    """
    loud = nn.Linear(64, 64)
    loud.weight.data += torch.eye(64)
    return Model(lambda m, x: m.loud(x) + m.quiet(x.sin()).tanh() * 0.01, loud=loud, quiet=nn.Linear(64, 64))


@pytest.mark.parametrize(
    ("budget", "loud", "quiet"), [(0.05, "int8", "int8"), (0.008, "bf16", "int8"), (1e-6, "fp32", "fp32")]
)
@needs_onednn
def test_auto_spends_the_budget_where_it_costs_least(lowered, budget, loud, quiet):
    model, x = two_paths(), tokens()
    report, _, loaded = lowered(model, tokens, "auto", max_error=budget)
    assert precisions(report) == {"loud": loud, "quiet": quiet}
    assert error(loaded(x), model(x)) <= budget
    assert report.precision.held_out == ["3.safetensors", "7.safetensors"]
    assert len(report.precision.calibration) == 6
    assert all((layer.error > 0) == (layer.microseconds_saved > 0) for layer in report.precision.layers)


@pytest.mark.parametrize("kind", ["mlp", "speech"])
@needs_onednn
def test_auto_times_each_kernel_that_the_processor_has(lowered, real_timings, monkeypatch, kind):
    raced, race = [], tuning.race
    monkeypatch.setattr(tuning, "_read_cache", lambda path: {})
    monkeypatch.setattr(tuning, "race", lambda contestants: raced.append(set(contestants)) or race(contestants))
    build, make = KINDS[kind]
    report = lowered(build(), make, "auto")[0]
    native = {name for name, dtype in (("bf16", torch.bfloat16), ("int8", torch.int8)) if is_native(dtype)}
    assert raced == [{"fp32", *native}] * 2
    assert {layer.precision for layer in report.precision.layers} <= raced[0]


@needs_onednn
def test_auto_chooses_again_if_the_file_is_over_budget(lowered, monkeypatch):
    measured = Sensitivity.error_of
    monkeypatch.setattr(Sensitivity, "error_of", lambda self, choices: measured(self, choices) / 3)
    monkeypatch.setattr(Sensitivity, "_errors_alone", lambda *_: {"fp32": 0.0, "bf16": 1e-5, "int8": 1e-4})
    report = lowered(two_paths(), tokens, "auto", max_error=0.012)[0]
    assert report.verification.error <= 0.012
    assert "chose again" in report.warnings[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
@needs_onednn
def test_the_budget_binds_every_mode(lowered, tmp_path, precision):
    with pytest.raises(frostfold.VerificationFailed, match="--max-error is 1e-05"):
        lowered(mlp(), tokens, precision, max_error=1e-5)
    assert not list(tmp_path.glob("out*"))


@needs_onednn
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
@needs_onednn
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


@needs_onednn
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


@needs_onednn
def test_the_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/precision.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert (tmp_path / "int8.pt2").exists()


def test_clipping_gives_up_a_rare_extreme():
    rows = randn(200_000, 8)
    rows[0, 0] = 60
    whole, clipped = MinMax(), Clipping()
    for observer in (whole, clipped):
        observer.record(rows)
    assert clipped.levels().step < 0.9 * whole.levels().step == 0.9 * clipped.levels().widest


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
