"""Differences are judged against the original's own rounding noise."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import frostfold
from benchmarks.verifier import subjects
from benchmarks.verifier.trials import try_faults, try_right
from frostfold.verification import second_look
from frostfold.verification.perturbation import Perturbation
from frostfold.verification.rounding_judge import RoundingJudge
from tests.support import Model, export, randn


def verdict(first, second, *inputs, dtype=torch.float32, **options):
    """Each body gets the result of the same small network."""
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 5)).to(dtype)
    inputs = inputs or (randn(16, 16).to(dtype),)
    programs = (export(Model(lambda m, x, body=body: body(m.net(x)), net=net), *inputs) for body in (first, second))
    return frostfold.verify(*programs, **options)


def rounded_otherwise(y):
    return y * 3 / 7 * (7 / 3)


def on_last_column(last, others):
    return torch.tensor([others] * 4 + [last])


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda y: y * on_last_column(1, 1e6), lambda y: y * on_last_column(1.01, 1e6)),
        (lambda y: y + on_last_column(500.0, 0), lambda y: y * on_last_column(1.02, 1) + on_last_column(500.0, 0)),
        (lambda y: y * 1e-30, lambda y: y * 1.01e-30),
        (lambda y: y * 1e30, lambda y: y * 1.01e30),
        (lambda y: y.masked_fill(y < 0.1, -1e9), lambda y: (y * 1.01).masked_fill(y < 0.1, -1e9)),
        (lambda y: y * (y > 0).bfloat16().float(), lambda y: y * (y > 0).bfloat16().float() * 1.001),
        (lambda y: (y.argmax(-1), y), lambda y: (y.argmax(-1), y * 1.001)),
    ],
    ids=["small column", "offset", "tiny", "huge", "masked", "lossless cast", "beside a choice"],
)
def test_a_small_fault_cannot_hide(right, wrong, rows):
    result = verdict(right, wrong, randn(rows, 16))
    assert "is off by" in result.failure
    assert result.error > result.tolerance


def test_weights_stored_in_half_precision_do_not_loosen_the_verdict():
    weight = randn(8, 8).bfloat16()
    models = (Model(lambda m, x, k=k: x @ m.w.float() * k, w=weight) for k in (1, 1.001))
    assert not frostfold.verify(*(export(model, torch.linspace(-1, 1, 32).view(4, 8)) for model in models))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_cancellation_is_the_programs_own_noise(dtype):
    offset = 0.01 / torch.finfo(dtype).eps
    result = verdict(lambda y: y + offset - offset, lambda y: y + 0, dtype=dtype)
    assert result.passed
    assert 1e-3 < result.error <= result.tolerance
    assert result.noise > 1e-3
    assert not verdict(lambda y: y + offset - offset, lambda y: y * 2, dtype=dtype)


def test_a_negligible_difference_costs_no_further_run(monkeypatch):
    monkeypatch.delattr(RoundingJudge, "_run_perturbed")
    result = verdict(lambda y: y + 0, rounded_otherwise)
    assert (result.passed, result.noise) == (True, None)
    assert 0 < result.error <= result.tolerance


def test_exact_allows_no_rounding():
    assert "--exact allows none" in verdict(lambda y: y + 0, rounded_otherwise, exact=True).failure


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: y.argmax(-1),
        lambda y: y.topk(2).indices,
        lambda y: y > 0.2,
        lambda y: (y * 20).round().to(torch.int8),
        lambda y: (y > 0.2).nonzero(),
    ],
    ids=["argmax", "top-k", "threshold", "rounding", "selection"],
)
def test_a_discrete_output_may_differ_only_near_a_tie(decide):
    x, dtype = randn(1024, 16).bfloat16(), torch.bfloat16
    result = verdict(decide, lambda y: decide(rounded_otherwise(y)), x, dtype=dtype)
    assert result.passed
    assert result.ties
    assert not verdict(decide, lambda y: decide(y + on_last_column(0.15, 0).to(dtype)), x, dtype=dtype)


def test_fake_quantization_may_not_take_a_step_away_from_a_tie():
    x = randn(512, 16)
    assert not verdict(lambda y: (y * 50).round() / 50, lambda y: (y * 50 + 0.01).round() / 50, x)


def test_exact_numbers_make_no_ties():
    x = torch.arange(-64.0, 64)
    assert not frostfold.verify(*(export(Model(body), x) for body in (lambda m, x: x * 2 > 4, lambda m, x: x * 2 >= 4)))


def test_noise_is_measured_inside_control_flow():
    def model(branch):
        return export(Model(lambda m, x: torch.cond(x.sum() < 1e9, branch, torch.neg, (x,))), x)

    x = randn(8, 8)
    assert frostfold.verify(model(lambda x: x + 1e4 - 1e4), model(lambda x: x + 0)).noise > 1e-4


def test_a_fault_below_the_noise_of_half_precision_shows_on_the_second_look(monkeypatch):
    def body(m, x, gain):
        y = m.layer(x)
        return y.float().mul_(gain).bfloat16() + 4 - 4 + y

    layer, x = nn.Linear(16, 64).bfloat16(), randn(16, 16).bfloat16()
    right, wrong = (export(Model(partial(body, gain=gain), layer=layer), x) for gain in (1.0, 1.02))
    assert "is off by" in frostfold.verify(right, wrong).failure
    monkeypatch.setattr(second_look, "ALLOWANCE", 0)
    assert frostfold.verify(right, wrong)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_perturbation_spares_special_values_and_its_input(dtype):
    limits = torch.finfo(dtype)
    special = torch.tensor([0.0, -0.0, 1, -2, math.inf, -math.inf, math.nan], dtype=dtype)
    ordinary = torch.cat(
        [randn(500, dtype=torch.float64).to(dtype), torch.tensor([limits.min, limits.max], dtype=dtype)]
    )
    values = torch.cat([special, ordinary])
    before, module = values.clone(), export(Model(lambda m, x: x * 1), values).graph_module
    Perturbation().attach(module)
    (moved,) = module(values)
    torch.testing.assert_close(values, before, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(moved[: len(special)], special, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(moved[len(special) :], ordinary, rtol=16 * limits.eps, atol=0)
    assert (moved[len(special) :] != ordinary).sum() > 100


@pytest.mark.parametrize(
    ("name", "dtype"), [("encoder", torch.float32), ("classifier", torch.bfloat16), ("state", torch.float16)]
)
def test_seeded_faults_are_caught(name, dtype):
    trials = [trial for trial in try_faults(subjects.ORDINARY[name], dtype, 4) if trial.effect.changes_an_output]
    assert len(trials) >= 3
    assert [trial.name for trial in trials if not trial.is_caught] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["state", "fake quantization", "dynamic int8", "experts", "near a pole", "dead units"])
def test_right_optimizations_of_touchy_models_raise_no_alarm(name, dtype):
    assert try_right(subjects.TOUCHY[name], dtype, "portable") is None


def test_state_is_followed_as_load_runs_the_program():
    assert try_right(subjects.TOUCHY["state"], torch.float32, "cpu") is None
