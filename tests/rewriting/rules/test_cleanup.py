import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, conv, cube, export, ops, optimized, randn, refusals


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    "nothing",
    [
        lambda y: F.dropout(y, 0.5, False),
        lambda y: F.dropout2d(y, 0.5, False),
        lambda y: F.dropout(y, 0.0, True),
        lambda y: y.clone().detach(),
        lambda y: y.float().to("cpu"),
        lambda y: y.double().float(),
        lambda y: y.expand(2, 4, 4, 4).repeat(1, 1, 1, 1)[:, 0:4],
        lambda y: F.pad(torch.cat([y]), (0, 0)),
        lambda y: y.flatten(1).unsqueeze(0).view(2, 4, 4, 4),
        lambda y: y.permute(0, 2, 3, 1).transpose(1, 2).permute(0, 3, 2, 1),
        lambda y: [y.sum(), y][1],
        lambda y: (y * 1 / 1.0 - 0) ** 1,
    ],
)
def test_ops_that_do_nothing_go(nothing, decomposed):
    model = Model(lambda m, x: nothing(m.conv(x).sin()).cos(), conv=conv())
    assert optimized(model, cube(), decomposed=decomposed, exact=True, tolerance=0).after.ops == 3


@pytest.mark.parametrize(
    "something",
    [lambda y: y.half().float(), lambda y: F.pad(y, (1, -1)), lambda y: y.view(torch.int32), lambda y: y.mT],
)
def test_ops_that_only_keep_the_shape_stay(something):
    assert optimized(Model(lambda m, x: something(x.sin()).cos()), cube()).after.ops > 2


def test_a_squeeze_of_a_dynamic_dimension_stays():
    model = Model(lambda m, x: x.sin().squeeze(0).unsqueeze(0).cos())
    optimized(model, randn(3, 2), dynamic=[{0: Dim("n")}], calls=[(randn(4, 2),), (randn(1, 2),)])


def test_a_check_of_an_input_dtype_stays():
    program = frostfold.optimize(export(Model(lambda m, x: (x * 2).float().sin().float()), randn(3))).program
    assert sum("assert" in str(node.target) for node in program.graph.nodes) == 1
    with pytest.raises(RuntimeError, match="dtype"):
        program.module()(randn(3).double())


def test_equal_subexpressions_are_computed_once():
    assert ops(optimized(Model(lambda m, x: x.exp().sum(0) * x.exp().sum(0) + x.exp().sum(1)), randn(3, 3)))["exp"] == 1


def test_a_subexpression_is_not_reused_across_a_write():
    def body(m, x):
        y = x * 2
        before = y.sum()
        y[0] = 0
        return before + y.sum()

    assert ops(optimized(Model(body), randn(3)))["sum"] == 2


def test_equal_weights_are_stored_once():
    table = randn(1000)
    nearly = table.clone()
    nearly[500] += 1
    model = Model(lambda m, x: (x * m.a).sin() * m.b + m.c, a=table, b=table.clone(), c=nearly)
    assert optimized(model, randn(1000)).after.weights == 2


def test_equal_state_stays_apart():
    model = Model(lambda m, x: m.a.add_(x) * m.b + m.c, a=torch.ones(3), b=torch.ones(3), c=torch.ones(3))
    assert optimized(model, randn(3)).after.weights == 2


def test_a_constructor_needs_no_input():
    report = optimized(Model(lambda m, x: x + (torch.ones_like(x).cumsum(0) + x.new_zeros(3)).float()), randn(3))
    assert "cumsum" in ops(report)  # the dtype of x is not known
    assert ops(optimized(Model(lambda m, x: x + torch.ones_like(x.float()).cumsum(0)), randn(3))) == {"add": 1}


@pytest.mark.parametrize("decomposed", [False, True])
def test_zero_padding_moves_into_the_conv(decomposed):
    model = Model(lambda m, x: m.conv(F.pad(x, (2, 2, 1, 1))), conv=conv(stride=2))
    assert optimized(model, cube(), decomposed=decomposed).after.ops == 1


@pytest.mark.parametrize("padding", [{"value": 1.0}, {"mode": "reflect"}, {"pad": (0, 1, 0, 1)}, {"pad": (-1, -1)}])
def test_other_padding_stays(padding):
    report = optimized(Model(lambda m, x: m.conv(F.pad(x, **{"pad": (1, 1, 1, 1)} | padding)), conv=conv()), cube())
    assert "pad" in ops(report)
    assert bool(refusals(report, "fold-padding")) == (padding.get("pad") == (0, 1, 0, 1))


def test_in_place_ops_stay_in_place():
    model = Model(lambda m, x: m.relu(m.conv(x).mul_(2)), conv=conv(), relu=nn.ReLU(inplace=True))
    assert ops(optimized(model, cube())) == {"conv2d": 1, "relu_": 1}


def test_scalars_that_compare_equal(check):
    def body(m, x):
        whole = x.long()
        return (
            torch.stack([1 / (x * 0.0), 1 / (x * -0.0), 1 / (-x.abs() * 0 + 0)]),
            (whole * 2).neg(),
            (whole * 2.0).neg(),
        )

    check(Model(body), randn(3))


def test_times_zero_keeps_nan(check):
    calls = [(torch.tensor([torch.nan, torch.inf, value]),) for value in (1.0, 2.0)]
    check(Model(lambda m, x: x * 0 + x * m.zeros, zeros=torch.zeros(3)), randn(3), calls=calls)


def test_explicit_layout_before_group_norm():
    model = Model(lambda m, x: m.norm(x.clone(memory_format=torch.contiguous_format) * 2), norm=nn.GroupNorm(2, 4))
    other_layout = (cube() + 1e3).contiguous(memory_format=torch.channels_last)
    optimized(model, cube(), calls=[(other_layout,)], tolerance=1e-3)


def test_explicit_layout_of_an_output():
    model = Model(lambda m, x: (x * 2).clone(memory_format=torch.contiguous_format))
    optimized(model, randn(4, 4), calls=[(randn(4, 4).t(),)])
