"""What every rewrite keeps, whichever rule makes it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, assert_close, batch_norm, conv, cube, export, optimized, randn, refusals

LENGTH, BATCH = [{1: Dim.DYNAMIC}], [{0: Dim("batch", min=1)}]


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


def test_returned_constant_is_fresh(check):
    assert len(check(Model(lambda m, x: (x + 1, 8 * m.anchors), anchors=randn(3)), randn(3)).folded) == 1


def test_equal_outputs_stay_apart(check):
    check(Model(lambda m, x: (x * m.gain, x * m.gain), gain=randn(3)), randn(3))


@pytest.mark.parametrize("copy", [torch.clone, lambda t: t * 1, lambda t: t.t().reshape(-1).reshape(3, 2).clone().t()])
def test_a_returned_copy_stays_a_copy(check, copy):
    check(Model(lambda m, x: (copy(x), copy(m.weight), copy(x.exp()), x.exp()), weight=randn(2, 3)), randn(2, 3))


def test_a_returned_weight_is_state():
    optimized(Model(lambda m, x: (x * m.gain.exp(), m.gain[:2]), gain=randn(3)), randn(3))


def test_a_returned_view_of_an_input_stays_one():
    optimized(Model(lambda m, x: F.dropout(x[:, 1:2], 0.5, False).transpose(1, 1)), randn(3, 4), dynamic=BATCH)


def test_input_that_requires_grad():
    model = linear(lambda m, x: m.a(x).relu_() * m.b(x).relu_(), b=nn.Linear(8, 8))
    x = randn(1, 8, requires_grad=True)
    program = export(model, x)
    expected = program.module()(x)
    assert_close(frostfold.optimize(program).program.module()(x), expected)


@pytest.mark.parametrize(
    "step",
    [
        torch.floor,
        torch.Tensor.ceil_,
        torch.Tensor.int,
        lambda y: (y.t() + 0.5).clamp(0, 99).round(),
        lambda y: y >= 3,
        lambda y: y % 1,
        lambda y: torch.div(y, 1, rounding_mode="trunc"),
        lambda y: torch.bucketize(y, torch.arange(70.0), right=True),
        lambda y: torch.isin(y, torch.arange(70.0)),
        lambda y: torch.copysign(torch.ones(()), y - 7),
    ],
)
def test_nothing_is_rounded_differently_before_a_step(step):
    tenths = torch.arange(1.0, 65).view(16, 4) / 10
    model = Model(lambda m, x: step(F.linear(x, m.w) / 0.1), w=torch.eye(4))
    report = optimized(model, tenths, calls=[(tenths,)], tolerance=0)
    assert "whole step" in refusals(report, "fold-affine")


@pytest.mark.parametrize(
    "ending", [lambda y: y.argmax(1), lambda y: y.topk(2, 1)[1], lambda y: (y.sigmoid() * 9).byte()]
)
def test_a_choice_or_a_distant_step_stops_no_rewrite(ending):
    model = Model(lambda m, x: ending(m.norm(m.conv(x))), conv=conv(), norm=batch_norm())
    assert frostfold.preview(export(model, cube())).rule_counts["fold-affine"] == 1
