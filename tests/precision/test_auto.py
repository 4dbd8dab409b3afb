"""`--precision auto`: its estimates, and what it chooses by them."""

import math

import pytest
import torch
from torch import nn

import frostfold
from frostfold.precision import search
from frostfold.precision.costs import this_processor
from frostfold.precision.search import Option
from frostfold.precision.trials import Trials
from tests.precision.models import AVX2, WITH_VNNI, error, precisions
from tests.support import Model, export, randn


def two_paths():
    """The output hardly depends on one layer, and wholly on the other."""
    layers = {"loud": nn.Linear(128, 128), "quiet": nn.Linear(128, 128)}
    return Model(lambda m, x: m.loud(x) + m.quiet(x.sin()).tanh() * 0.01, **layers)


def rows(count=64):
    return randn(count, 128)


def preview(model, make, **options):
    inputs = [(make(),) for _ in range(4)]
    return frostfold.preview(export(model, make()), inputs=inputs, **{"precision": "auto", "max_error": 0.05} | options)


@pytest.mark.parametrize(
    ("budget", "loud", "quiet"), [(0.05, "int8", "int8"), (0.004, "int16", "int8"), (3e-7, "fp32", "fp32")]
)
def test_auto_spends_the_budget_where_it_costs_least(lowered, budget, loud, quiet):
    model, x = two_paths(), rows()
    report, stock, _ = lowered(model, rows, "auto", max_error=budget)
    assert precisions(report) == {"loud": loud, "quiet": quiet}
    assert error(stock(x), model(x)) <= budget
    assert report.precision.held_out == ["3.safetensors", "7.safetensors"]
    assert len(report.precision.calibration) == 6
    assert all((layer.error > 0) == (layer.microseconds_saved > 0) for layer in report.precision.layers)
    assert not any("chose again" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("processor", "count", "loud", "quiet"),
    [(AVX2, 64, "int16", "int16"), (WITH_VNNI, 1, "int8-weights", "int4-weights")],
)
def test_the_choice_follows_the_processor_and_the_rows(estimate_for, processor, count, loud, quiet):
    estimate_for(processor)
    assert precisions(preview(two_paths(), lambda: rows(count))) == {"loud": loud, "quiet": quiet}


def test_a_conv_that_winograd_serves_leaves_fp32_only_for_vnni(estimate_for):
    model = Model(lambda m, x: m.conv(x), conv=nn.Conv2d(64, 64, 3, padding=1))
    for processor, wanted in ((AVX2, "fp32"), (WITH_VNNI, "int8")):
        estimate_for(processor)
        assert precisions(preview(model, lambda: randn(1, 64, 16, 16))) == {"conv": wanted}


def test_this_processor_follows_the_engine(monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setenv("FROSTFOLD_ISA", "sse")
    processor = this_processor()
    assert (processor.int16, processor.int8, processor.bf16) == (1, 1, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layers_error_is_that_of_the_outputs(mode):
    """The way back passes ops that write in place."""
    layers = {"first": nn.Linear(128, 128), "last": nn.Linear(128, 128)}
    model = Model(lambda m, x: m.last(m.first(x).relu_().add_(x.cos())).mul_(0.05).add_(x), **layers)
    program, inputs = export(model, rows()), [(rows(),) for _ in range(8)]
    with mode():
        report = frostfold.optimize(program, precision="int8", inputs=inputs).report
    estimate = math.hypot(*(layer.error for layer in report.precision.layers))
    assert estimate == pytest.approx(report.verification.error, rel=0.4)
    assert estimate < 0.001


def test_without_gradients_a_layers_own_error_stands_in():
    model = Model(lambda m, x: m.linear(x).tanh().sort(-1).indices, linear=nn.Linear(128, 16))
    (layer,) = preview(model, rows, precision="int8").precision.layers
    assert 0.002 < layer.error < 0.02


def test_auto_chooses_again_if_the_file_is_over_budget(lowered, monkeypatch):
    measured = Trials.errors
    monkeypatch.setattr(Trials, "errors", lambda self, choices: [each / 4 for each in measured(self, choices)])
    report = lowered(two_paths(), rows, "auto", max_error=0.006)[0]
    assert precisions(report) == {"loud": "int16", "quiet": "int8"}
    assert "chose again" in report.warnings[0]


def ladder(int8_error):
    return {"fp32": Option(100, 0), "int16": Option(50, int8_error / 100), "int8": Option(25, int8_error)}


@pytest.mark.parametrize("surprise", [0.2, 1, 5])
def test_the_search_corrects_its_estimates_in_few_runs(surprise):
    layers, runs = {str(number): ladder(0.001 * (1 + number) / surprise) for number in range(60)}, []

    def error_of(choices):
        runs.append(choices)
        return surprise * math.hypot(*(layers[name][precision].error for name, precision in choices.items()))

    chosen = search.choose(layers, error_of, 0.05)
    assert len(runs) <= 3
    assert 0.04 <= error_of(chosen) <= 0.05
    assert [chosen[name] for name in layers] == sorted(chosen.values(), reverse=True)  # int8, and then int16


def test_the_search_gives_up_on_errors_that_are_not_finite():
    assert search.choose({"only": ladder(0.01)}, lambda choices: math.nan, 0.05) == {}


def test_the_search_spends_no_error_on_a_trifle():
    trifle = {"fp32": Option(0.1, 0), "int8": Option(0.05, 0.02)}
    assert search.choose({"large": ladder(0.01), "trifle": trifle}, lambda choices: 0.01, 0.05) == {"large": "int8"}
