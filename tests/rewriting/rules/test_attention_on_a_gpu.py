"""What the portable rules make of attention must suit CUDA's fused kernel, which a stand-in plays here."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, assert_close, export, randn

LOWEST = torch.finfo().min


def as_on_cuda(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The conditions of torch's memory-efficient kernel, and its arithmetic in powers of two."""
    assert not enable_gqa, "only the slow kernel shares heads in fp32"
    for x in (q, k, v):
        assert x.stride(-1) == 1, "this gets the slow kernel"
        assert all(step % 4 == 0 for step in (*x.stride()[:-1], x.storage_offset())), "not correctly aligned"
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if attn_mask is not None:
        assert (attn_mask.stride(-1), attn_mask.shape[-1]) == (1, k.shape[-2])
        scores = scores + attn_mask
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
    scores = scores * math.log2(math.e)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp2()
    return (weights / weights.sum(-1, keepdim=True)).masked_fill(peak.isneginf(), 0) @ v


def assert_suits_cuda(model, *inputs, **options):
    module = frostfold.optimize(export(model, *inputs, **options), verify=False).program.module()
    (fused,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)
    fused.target = as_on_cuda
    module.recompile()
    with torch.no_grad():
        assert_close(module(*inputs), model(*inputs))


def padding():
    """With a row in which every key is hidden."""
    hidden = torch.rand(2, 1, 5, 5) > 0.5
    hidden[:, :, 1] = True
    return hidden


MASKED = {
    "filled": lambda m, scores, hidden: scores.masked_fill(hidden, LOWEST),
    "chosen": lambda m, scores, hidden: scores + torch.where(hidden, LOWEST, 0.0),
    "multiplied": lambda m, scores, hidden: scores + hidden.float() * LOWEST,
    "constant": lambda m, scores, hidden: scores + m.mask,
    "filled twice": lambda m, scores, hidden: scores.masked_fill(hidden, LOWEST).masked_fill(hidden.mT, -2.5e38),
    "transposed": lambda m, scores, hidden: scores + (hidden.float() * -1e4).mT,
}


@pytest.mark.parametrize("form", MASKED)
def test_masks(form):
    model = Model(lambda m, q, k, v, hidden: MASKED[form](m, q @ k.mT, hidden).softmax(-1) @ v, mask=padding() * LOWEST)
    assert_suits_cuda(model, *(randn(2, 3, 5, 4) for _ in range(3)), padding())


def heads(x):
    return x.unflatten(-1, (-1, 4)).transpose(1, 2)


def formula(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


LAID_OUT = {
    "odd rows": lambda m, x: formula(*map(heads, m.odd(x)[..., :24].chunk(3, -1))),
    "odd start": lambda m, x: formula(*map(heads, m.even(x).split([2, 8, 8, 8, 2], -1)[1:4])),
    "transposed": lambda m, x: formula(*(part.unflatten(1, (2, 4)).mT for part in m.conv(x.mT).chunk(3, 1))),
    "siblings": lambda m, x: F.scaled_dot_product_attention(*(heads(each(x)) for each in m.qkv)).sum() * m.gate(x),
    "groups": lambda m, x: formula(heads(m.even(x)[..., :16]), *[heads(m.qkv[0](x)).repeat_interleave(2, 1)] * 2),
}


@pytest.mark.parametrize("dynamic", [None, [{1: Dim("length")}]])
@pytest.mark.parametrize("form", LAID_OUT)
def test_layouts(form, dynamic):
    layers = {"odd": nn.Linear(8, 26), "even": nn.Linear(8, 28), "gate": nn.Linear(8, 2), "conv": nn.Conv1d(8, 24, 1)}
    model = Model(LAID_OUT[form], **layers, qkv=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)))
    assert_suits_cuda(model, randn(2, 5, 8), dynamic=dynamic)
