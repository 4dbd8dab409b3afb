"""Masks and repeated heads that `scaled_dot_product_attention` can do without."""

import torch
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, operand, rank, shape
from frostfold.report.advice import NO_GAIN
from frostfold.rewriting import build
from frostfold.rewriting.matchers.masks import triangle
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.attention import HIDDEN, restore_nans
from frostfold.rewriting.rules.views import is_reshape

_ROOTS = (aten.scaled_dot_product_attention,)


@rule("attention-mask", _ROOTS, exact=False)
def drop_mask(g: Rewriter, node: Node) -> Replacement:
    """A mask that hides nothing goes. One that hides just the later keys becomes `is_causal`."""
    given = arguments(node)
    mask = given["attn_mask"]
    values = None if mask is None or given["is_causal"] else triangle(g, mask)
    if values is None:
        return None
    if dtype(mask) == torch.bool:
        is_open, is_hidden = values, ~values
    else:
        is_open, is_hidden = values == 0, values <= max(HIDDEN, torch.finfo(dtype(mask)).min)
    covers_all = shape(mask)[-2:] == (shape(given["query"])[-2], shape(given["key"])[-2])
    is_causal = bool(is_open[0] and is_hidden[1]) and covers_all and (given["scale"] is None or given["scale"] > 0)
    if not (is_causal or is_open.all()):
        return None
    result = g.call_by_name(node.target, given | {"attn_mask": None, "is_causal": is_causal})
    return restore_nans(g, result, given["query"], given["key"], given["value"], is_causal=is_causal)


def _before_repeat(g: Rewriter, node: Node) -> Node | None:
    """The tensor of which `node` repeats each head several times in a row."""
    if rank(node) != 4:
        return None
    if node.target is aten.repeat_interleave.self_int and g.op(node):
        return operand(node) if arguments(node)["dim"] in (1, -3) else None
    if not is_reshape(g, node) or g.op(expanded := operand(node)) is not aten.expand or rank(expanded) != 5:
        return None
    batch, heads, repeats, *rest = shape(expanded)
    if shape(operand(expanded)) != (batch, heads, 1, *rest) or shape(node) != (batch, heads * repeats, *rest):
        return None
    return build.reshape(g, operand(expanded), (batch, heads, *rest))


@rule("attention-groups", _ROOTS, exact=False)
def share_heads(g: Rewriter, node: Node) -> Replacement:
    given = arguments(node)
    keys, values = _before_repeat(g, given["key"]), _before_repeat(g, given["value"])
    if keys is None or values is None or shape(keys)[:2] != shape(values)[:2]:
        return None
    if any(shape(given[name])[:-2] != shape(given["key"])[:-2] for name in ("query", "value")):
        return None
    if not g.runs_on_cpu and dtype(node).itemsize >= 4:
        raise Refusal("on a GPU, only half precision has a fused kernel for shared heads", NO_GAIN)
    return g.call_by_name(node.target, given | {"key": keys, "value": values, "enable_gqa": True})


RULES = (drop_mask, share_heads)
