"""A NaN reaches the outputs that it reached before, whichever kernel takes in the activation after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    Model,
    conv,
    cube,
    optimized,
    randn,
)


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.hardsigmoid, F.silu])
def test_nan_survives_an_activation(check, activation):
    spoiled = cube()
    spoiled[0, 0, 0, 0] = torch.nan
    model = Model(lambda m, x: (activation(m.a(x)), activation(m.b(x.log()))), a=conv(), b=conv())
    check(model, cube(), calls=[(spoiled,), (cube(),)])


def test_mean_of_nothing_before_a_fused_relu(onednn_wins):
    model = linear(lambda m, x, chosen: m.a(x[chosen].mean(0, True)).relu())
    x, chosen = randn(3, 8), torch.tensor([True, True, False])
    optimized(model, x, chosen, calls=[(x, torch.zeros_like(chosen))], target="cpu")


def test_complex_nan_before_a_fused_relu(onednn_wins):
    x = randn(3, 8, dtype=torch.complex64)
    optimized(linear(lambda m, x: m.a(x.abs()).relu()), x, calls=[(x * torch.nan,)], target="cpu")


def test_overflow_from_ordinary_inputs_before_a_fused_relu(onednn_wins):
    x = randn(3, 8)
    model = linear(lambda m, x: m.a((y := x * x * x * x * x) - y * 2).relu())
    optimized(model, x, calls=[(x * 1e8,)], target="cpu")
