import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    Model,
    ops,
    optimized,
    parameter,
    randn,
    trained,
)

both_forms = pytest.mark.parametrize("decomposed", [False, True])


def variance(x):
    return (x - x.mean(-1, keepdim=True)).pow(2).mean(-1, keepdim=True)


@both_forms
@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("gelu", lambda m, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
        ("gelu", lambda m, x: x * (torch.erf(0.70710678 * x) + 1) / 2),
        ("gelu", lambda m, x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("gelu", lambda m, x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
        ("silu", lambda m, x: torch.sigmoid(x) * x),
        ("hardswish", lambda m, x: x * F.relu6(x + 3) / 6),
        ("hardswish", lambda m, x: x * F.hardsigmoid(x)),
        ("hardsigmoid", lambda m, x: F.relu6(x + 3.0) / 6.0),
        ("rms_norm", lambda m, x: m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2))),
        ("rms_norm", lambda m, x: x / (1e-2 + (x * x).mean((1, 2), keepdim=True)).sqrt()),
        ("rms_norm", lambda m, x: x * (x.square().mean(2, keepdim=True) + 1e-2) ** -0.5 * (1 + m.w)),
        ("layer_norm", lambda m, x: m.w * (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance(x) + 1e-2) + m.b),
        (
            "layer_norm",
            lambda m, x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, False, True) + 1e-2).rsqrt() * m.w - m.b,
        ),
    ],
)
def test_a_formula_becomes_one_op(op, body, decomposed):
    model = Model(lambda m, x: body(m, x.float()), w=parameter(8), b=parameter(8))
    assert ops(optimized(model, randn(2, 3, 8), decomposed=decomposed)) == {op: 1}


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * 0.5 * (1.0 + torch.erf(x / 1.4)),
        lambda m, x: x * 0.5 * (1.0 + torch.erf(x.flip(0) / math.sqrt(2.0))),
        lambda m, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.05 * x**3))),
        lambda m, x: x * torch.sigmoid(1.702 * x),
        lambda m, x: x * F.relu6(x + 2) / 6,
        lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-2),
        lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-2),
        lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-2),
        lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-2).sqrt(),
    ],
)
def test_a_near_miss_stays(body):
    assert not any("recognize" in rule for rule in optimized(Model(body), randn(4, 4, 4)).rule_counts)


def test_quick_gelu_between_layers_becomes_silu():
    model = Model(lambda m, x: m.b((y := m.a(x)) * torch.sigmoid(1.702 * y)), a=nn.Linear(4, 8), b=nn.Linear(8, 4))
    assert ops(optimized(model, randn(3, 4))) == {"linear": 2, "silu": 1}


def test_shift_after_an_fp32_layer_norm_on_bf16():
    model = Model(lambda m, x: m.norm(x) + m.shift, norm=trained(nn.LayerNorm(8)), shift=randn(8).bfloat16())
    optimized(model, randn(3, 8).bfloat16())
