import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import (
    Model,
    export,
    ops,
    optimized,
    randn,
    refusals,
)

both_forms = pytest.mark.parametrize("decomposed", [False, True])
ATTENTION = "scaled_dot_product_attention"


def heads(length=5):
    return tuple(randn(2, 3, length, 4) for _ in range(3))


def hidden(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def spoiled(tensor, row):
    """With a NaN in one row of each matrix."""
    tensor = tensor.clone()
    tensor[..., row, 0] = torch.nan
    return tensor


def masked_attention(m, q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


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
@pytest.mark.parametrize("dynamic", [None, [{2: Dim("length", max=64)}]])
def test_self_attention_needs_no_mask(weights, dynamic, decomposed):
    def body(m, x):
        q, k, v = m.project(x).chunk(3, -1)
        return (weights(q, k) @ v).sin()

    calls = [heads(length)[:1] for length in ((1, 2, 9) if dynamic else (5,))]
    calls.append((spoiled(calls[-1][0], row=-1),))
    model = Model(body, project=nn.Linear(4, 12))
    report = optimized(model, heads()[0], dynamic=dynamic, calls=calls, decomposed=decomposed)
    assert ops(report).keys() - {"chunk", "split_with_sizes"} == {"linear", ATTENTION, "sin"}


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
    inputs = (randn(2, 6, 5, 4), *heads()[:2])
    assert ("attention-groups" in optimized(model, *inputs, target="cpu").rule_counts) == is_grouped
    assert frostfold.preview(export(model, *inputs)).rewrites == []


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -65504.0), (torch.bfloat16, -1e4)])
def test_half_precision_mask_absorbs_the_scores_of_a_padded_row(dtype, fill):
    mask = torch.zeros(1, 1, 6, 6, dtype=dtype)
    mask[:, :, 0] = fill
    inputs = (*(randn(1, 2, 6, 8).to(dtype) for _ in "qkv"), mask)
    assert "swamps" in refusals(optimized(Model(masked_attention), *inputs, calls=[inputs]), "recognize-attention")


def test_attention_over_no_keys():
    q, k, keys = randn(1, 2, 5, 8), randn(1, 2, 6, 8), Dim("keys", min=0)
    model = Model(lambda m, q, k, mask: masked_attention(m, q, k, k, mask))
    optimized(model, q, k, randn(6), dynamic=[None, {2: keys}, {0: keys}], calls=[(q, k[:, :, :0], randn(0))])


def test_attention_with_baddbmm():
    model = Model(lambda m, q, k, v, bias: bias.baddbmm(q, k.mT, alpha=0.3).softmax(-1) @ v)
    report = optimized(model, *(randn(2, 6, 8) for _ in "qkv"), randn(2, 1, 6))
    assert "scaled_dot_product_attention" in ops(report)


def test_attention_with_einsum():
    def body(m, q, k, v):
        return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)

    assert "scaled_dot_product_attention" in ops(optimized(Model(body), *(randn(2, 2, 6, 8) for _ in "qkv")))


def filled(scores, mask, value=-math.inf):
    return scores.masked_fill(mask, value).softmax(-1)


FORMS = {
    "no mask": lambda m, q, k, v, mask: (q @ k.mT).softmax(-1) @ v,
    "padding filled": lambda m, q, k, v, mask: filled(q @ k.mT, mask[..., :1, :]) @ v,
    "causal filled": lambda m, q, k, v, mask: filled(q @ k.mT, hidden(q.shape[2])) @ v,
    "rows filled": lambda m, q, k, v, mask: filled(q @ k.mT, mask, torch.finfo().min) @ v,
    "bias filled": lambda m, q, k, v, mask: filled(q @ k.mT + (1 - 2.0 * mask).log(), mask, torch.finfo().min) @ v,
    "causal added": lambda m, q, k, v, mask: (q @ k.mT + hidden(q.shape[2]) * -1e30).softmax(-1) @ v,
    "causal given": lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, ~hidden(q.shape[2])),
    "open given": lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, torch.zeros(1, k.shape[2])),
}


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("form", FORMS)
def test_each_nan_reaches_just_the_outputs_that_it_did(form, length):
    q, k, v = heads(length)
    mask = torch.zeros(2, 1, length, length, dtype=torch.bool)
    mask[..., -1] = mask[..., 2, :] = True
    calls = [(q, k, v, mask), (q, k * torch.nan, v, mask)]
    for row in (0, 2, -1):
        calls += [(spoiled(q, row), k, v, mask), (q, spoiled(k, row), v, mask), (q, k, spoiled(v, row), mask)]
    assert ATTENTION in ops(optimized(Model(FORMS[form]), q, k, v, mask, calls=calls))


def test_the_nan_of_an_infinite_key_under_a_causal_mask_is_not_lost():
    model, (q, k, v) = Model(FORMS["causal given"]), heads()
    result = frostfold.optimize(export(model, q, k, v, None), verify=False)
    q, k[..., -1, 0] = q.abs(), torch.inf
    assert result.report.rule_counts["attention-mask"] == 1
    assert model(q, k, v, None).isnan().all()
    assert result.program.module()(q, k, v, None).isnan().all()


def test_a_nan_that_arises_in_the_keys_alone_stays_hidden():
    def body(m, x, padding):
        q, k, v = m.project(x).chunk(3, -1)
        return filled(q @ (k / k.abs().sum(-1, True)).mT, padding[:, None]) @ v

    x, padding = randn(1, 6, 4), torch.arange(6)[None] > 3
    calls = [(x.masked_fill(padding[..., None], 0), padding)]
    assert ATTENTION in ops(optimized(Model(body, project=nn.Linear(4, 12, False)), x, padding, calls=calls))


def test_a_mask_of_queries_is_not_handed_to_the_fused_op():
    report = optimized(Model(masked_attention), *heads(), randn(2, 1, 5, 1))
    assert "same for every key" in refusals(report, "recognize-attention")
