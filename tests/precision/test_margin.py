"""The budget on inputs that frostfold did not see, and the figures beside it."""

import math
import random
from functools import partial
from statistics import NormalDist, fmean, median

import pytest
import torch
from torch import nn

import frostfold
from frostfold.verification.compare import deviation, relative_errors
from frostfold.verification.margin import error_bound
from tests.precision.models import mlp, tokens
from tests.support import Model, export, randn

NORMAL = NormalDist()
#: Each gives an error from a normal number, and the share of errors under a bound.
SOURCES = {
    "tight": (lambda z: math.exp(0.05 * z), lambda bound: NORMAL.cdf(math.log(bound) / 0.05)),
    "wide": (lambda z: math.exp(0.4 * z), lambda bound: NORMAL.cdf(math.log(bound) / 0.4)),
    "one number": (abs, lambda bound: 2 * NORMAL.cdf(bound) - 1),
}


def bounds(source, count):
    generator = random.Random(0)
    samples = ([SOURCES[source][0](generator.gauss()) for _ in range(count)] for _ in range(200))
    return [error_bound(errors[: count // 4], errors[count // 4 :]) for errors in samples]


@pytest.mark.parametrize("count", [8, 32])
@pytest.mark.parametrize("source", SOURCES)
def test_the_bound_covers_new_inputs(source, count):
    shares = list(map(SOURCES[source][1], bounds(source, count)))
    assert fmean(shares) >= 0.99
    assert fmean(share >= 0.99 for share in shares) >= 0.8


def test_the_margin_is_small_for_steady_errors_and_shrinks_with_more_inputs():
    assert 1.1 < median(bounds("tight", 32)) < median(bounds("tight", 8)) < 1.5


def test_errors_on_calibration_inputs_do_not_flatter_the_bound():
    assert error_bound([0.02] * 2, [0.01] * 6) == pytest.approx(error_bound([0.02] * 8))


@pytest.mark.parametrize(
    ("errors", "wanted"), [([0.0, 0.0], 0), ([], 0), ([0.1, math.nan], math.inf), ([0.01] * 999 + [0.5], 0.5)]
)
def test_odd_errors(errors, wanted):
    assert error_bound(errors) == wanted


@pytest.mark.parametrize(("count", "wanted"), [(1, [0.01, 0.01, 0.005]), (64, [0.1, 0.01, 0.005])])
def test_an_output_near_zero_is_measured_against_its_typical_size(count, wanted):
    outputs = [torch.full((count,), size) for size in (1e-4, 1.0, 2.0)]
    assert relative_errors([deviation(each, each + 0.01) for each in outputs]) == pytest.approx(wanted, rel=1e-3)


def test_a_regression_that_crosses_zero_stays_within_its_budget():
    first, second = (export(Model(lambda m, x, by=by: x.sum(-1) + by), randn(1, 4)) for by in (0.0, 0.01))
    inputs = [(torch.full((1, 4), value),) for value in (0.25, 0.0, -0.25, 1e-5, 0.25)]
    assert frostfold.verify(first, second, inputs=inputs, max_error=0.02).error == pytest.approx(0.01, rel=1e-3)


@pytest.fixture
def inputs():
    return [(tokens(),) for _ in range(8)]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_budget_between_the_error_and_its_bound(tmp_path, inputs, precision):
    program = export(mlp(), tokens())
    report = frostfold.optimize(program, tmp_path / "out.pt2", precision=precision, inputs=inputs).report
    assert report.verification.error < report.verification.bound < 2 * report.verification.error
    assert not report.warnings
    options = {"inputs": inputs, "max_error": (report.verification.error + report.verification.bound) / 2}
    assert frostfold.verify(program, tmp_path / "out.pt2", **options)
    if precision == "bf16":
        (warning,) = frostfold.optimize(program, precision=precision, **options).report.warnings
        assert "New inputs may exceed the budget" in warning
    else:
        with pytest.raises(frostfold.VerificationFailed, match=r"99% of new inputs need a budget of .*32 inputs"):
            frostfold.optimize(program, precision=precision, **options)


def test_few_inputs_and_a_budget_over_one_are_questioned(inputs):
    report = frostfold.optimize(export(mlp(), tokens()), precision="bf16", inputs=inputs[:3], max_error=5).report
    assert "For 5%, pass 0.05" in report.warnings[0]
    assert "only 3 of them" in report.warnings[1]


@pytest.mark.parametrize("ending", [lambda x: x, lambda x: x.softmax(-1), lambda x: x.log_softmax(-1)[:, :]])
def test_logits_get_agreement_and_divergence(ending):
    heads, x = (nn.Linear(4, 5), nn.Linear(4, 5)), randn(50, 4)
    programs = [export(Model(lambda m, x: ending(m.head(x)), head=head), x) for head in heads]
    verdict = frostfold.verify(*programs, inputs=[(x,)], max_error=0.1)
    p, q = (head(x).detach().softmax(-1) for head in heads)
    assert verdict.top1_agreement == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    assert verdict.kl_divergence == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=1e-4)
    assert verdict.cosine_similarity is None


def test_embeddings_get_cosine_similarity():
    x = torch.eye(16)
    x[0] = 0  # padding has no direction
    first, second = (export(Model(lambda m, x, by=by: x + by * x.roll(1, 1)), x) for by in (0.0, 0.75))
    verdict = frostfold.verify(first, second, inputs=[(x,)], max_error=1)
    assert (verdict.cosine_similarity, verdict.kl_divergence) == (pytest.approx(0.8), None)
    assert "cosine similarity 0.80000" in frostfold.digest.verdict(verdict)[1]


def test_noise_in_a_cache_is_not_held_to_the_budget():
    def step(m, ids, cache, by):
        return cache.index_fill_(2, ids, 1).sum(2) + (cache.std() > 0.1) * by

    ids, cache = torch.tensor([1]), torch.ones(1, 2, 3, 4)
    first, second = (export(Model(partial(step, by=by)), ids, cache) for by in (0.0, 1.0))
    assert frostfold.verify(first, second, max_error=0.05).cases == ["the example"]
    assert frostfold.verify(first, second, max_error=0.05)
    assert not frostfold.verify(first, second, max_error=0.05, inputs=[(ids, randn(1, 2, 3, 4))])
