import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import Model, ops, optimized, parameter, randn, refusals

both_forms = pytest.mark.parametrize("decomposed", [False, True])
ATTENTION = "scaled_dot_product_attention"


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
    assert ops(optimized(Model(body, w=parameter(8), b=parameter(8)), randn(2, 3, 8), decomposed=decomposed)) == {op: 1}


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


def heads(length=5):
    return tuple(randn(2, 3, length, 4) for _ in range(3))


def hidden(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


@both_forms
@pytest.mark.parametrize(
    "weights",
    [
        lambda q, k: (q @ k.transpose(-1, -2) / 2).softmax(-1),
        lambda q, k: F.dropout(((q * 0.3) @ (0.5 * k).mT).softmax(3), 0.1, False),
        lambda q, k: (q @ k.mT * 0.5).masked_fill(hidden(q.shape[2]), -math.inf).softmax(-1),
        lambda q, k: torch.where(~hidden(q.shape[2]), q @ k.mT, torch.finfo(q.dtype).min).softmax(-1),
        lambda q, k: (q @ k.mT + torch.full((q.shape[2],) * 2, -math.inf).triu(1)).softmax(-1),
    ],
)
@pytest.mark.parametrize("dynamic", [None, [{2: Dim("length", max=64)}] * 2])
def test_attention_needs_no_mask(weights, dynamic, decomposed):
    model = Model(lambda m, q, k: (weights(q, k) @ q).sin())
    calls = dynamic and [heads(length)[:2] for length in (1, 2, 9)]
    report = optimized(model, *heads()[:2], dynamic=dynamic, calls=calls, decomposed=decomposed)
    assert ops(report) == {ATTENTION: 1, "sin": 1}


def test_decomposed_attention_is_put_together_again():
    model = Model(lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask).sum(1).flatten())
    mask = torch.rand(2, 1, 5, 5) > 0.3
    mask[0, 0, 1] = False
    assert ATTENTION in ops(optimized(model, *heads(), mask, decomposed=True))


def test_attention_over_three_dimensions():
    model = Model(lambda m, q, k, v: torch.bmm((torch.bmm(q, k.mT) + m.bias).softmax(-1), v).sin(), bias=randn(3, 5, 5))
    assert ATTENTION in ops(optimized(model, *(x[0] for x in heads())))


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_row_with_every_key_masked_keeps_its_answer(fill):
    mask = torch.rand(2, 1, 5, 5) > 0.7
    mask[1, 0, 2] = True
    report = optimized(
        Model(lambda m, q, k, v, mask: (q @ k.mT).masked_fill(mask, fill).softmax(-1) @ v), *heads(), mask
    )
    assert (ATTENTION in ops(report)) == (fill < -1e30)
    assert ("whole row" in refusals(report, "recognize-attention")) == (fill > -1e30)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda m, q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda m, q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5, True) @ v,
        lambda m, q, k, v: ((q @ k.mT + q[..., :1]) * 0.5).softmax(-1) @ v,
        lambda m, q, k, v: (q @ k[:1].mT).softmax(-1) @ v,
    ],
)
def test_what_is_not_attention_stays(body):
    assert ATTENTION not in ops(optimized(Model(body), *heads()))


@pytest.mark.parametrize(
    ("mask", "is_needed"),
    [
        (torch.ones(1, 1, 5, 5, dtype=torch.bool), False),
        (torch.zeros(5, 5), False),
        (~hidden(5), False),
        (hidden(5) * -1e9, False),
        (hidden(5) * -3.0, True),
        (hidden(5).T, True),
        (~hidden(5)[:1], True),
        (torch.ones(5, 5, dtype=torch.bool).tril(1), True),
        (torch.stack([~hidden(5), torch.ones(5, 5, dtype=torch.bool)])[:, None], True),
    ],
)
def test_constant_masks(mask, is_needed):
    report = optimized(Model(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, m.mask), mask=mask), *heads())
    assert report.after.weights == is_needed


@pytest.mark.parametrize(
    ("repeat", "is_grouped"),
    [
        (lambda t: t[:, :, None].expand(2, 3, 2, 5, 4).reshape(2, 6, 5, 4), True),
        (lambda t: t.repeat_interleave(2, 1), True),
        (lambda t: t[:, None].expand(2, 2, 3, 5, 4).reshape(2, 6, 5, 4), False),
        (lambda t: t.repeat(1, 2, 1, 1), False),
    ],
)
def test_repeated_heads(repeat, is_grouped):
    model = Model(lambda m, q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)))
    assert (optimized(model, randn(2, 6, 5, 4), *heads()[:2]).after.ops == 1) == is_grouped
