"""What verification does on a GPU. "cpu:0" stands in for one: programs are moved there like to any other device."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import frostfold
from frostfold.graph.devices import reduces_precision
from frostfold.pipeline import planning
from frostfold.serialization.exported import from_exported
from frostfold.verification import check, runner
from tests.support import Model, export, randn

GPU = "cpu:0"


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The device of each call that is made, and whether the call failed."""
    made, call = [], runner.Runner.__call__

    def logged(self, *given):
        made.append((self._placed.device, "failed"))
        observation = call(self, *given)
        made[-1] = (self._placed.device, "ran")
        return observation

    monkeypatch.setattr(runner.Runner, "__call__", logged)
    for module in (check, planning):
        monkeypatch.setattr(module, "verifying_device", lambda home: GPU if home.startswith("cuda") else "cpu")
    return made


@torch.library.custom_op("frostfold_tests::touchy", mutates_args=())
def touchy(x: torch.Tensor, loss: float) -> torch.Tensor:
    """Loses this much under TF32."""
    return x * (1 + loss * reduces_precision(torch.device("cpu")))


touchy.register_fake(lambda x, loss: torch.empty_like(x))


def program(loss, device="cpu"):
    return replace(from_exported(export(Model(lambda m, x: touchy(x, loss)), randn(8))), device=device)


@pytest.mark.parametrize(("usual", "loss", "passes"), [(0.0, 1e-3, True), (0.05, 0.1, True), (1e-3, 0.1, False)])
def test_the_result_may_suffer_from_tf32_no_more_than_the_original(usual, loss, passes):
    original, candidate = program(usual), program(loss, "cuda:0")
    assert check.check(original, candidate).passed
    with torch.backends.flags(fp32_precision="tf32"):
        verdict = check.check(original, candidate)
    assert (verdict.passed, verdict.device) == (passes, GPU)
    assert passes or "TF32 moves output 0" in verdict.failure


def test_a_made_up_input_that_the_original_fails_on_never_reaches_the_gpu(calls):
    model = Model(lambda m, x: m.table[(x.sum() - 4).abs().mul(1e4).long()[None]], table=randn(3))
    verdict = frostfold.optimize(export(model, torch.tensor([0.25, 0.75] * 4)), target="cuda").report.verification
    assert verdict.skipped
    assert {("cpu", "failed"), (GPU, "ran")} <= set(calls)
    assert (GPU, "failed") not in calls


@pytest.mark.parametrize(("target", "device"), [("cuda", GPU), ("portable", "cpu")])
def test_under_exact_one_device_folds_and_runs_both_programs(monkeypatch, calls, target, device):
    folded_on, evaluator = [], planning.Evaluator
    monkeypatch.setattr(planning, "Evaluator", lambda weights, on: folded_on.append(str(on)) or evaluator(weights, on))
    source = export(Model(lambda m, x: m.layer(x) * m.layer.bias.sin(), layer=nn.Linear(4, 4)), randn(4))
    assert frostfold.optimize(source, target=target, exact=True).report.verification.device == device
    assert set(folded_on) == {device}
    assert [where for where, _ in calls[:2]] == [device] * 2
