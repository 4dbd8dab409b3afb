"""Masks that `scaled_dot_product_attention` can do without, and the layouts that its fused kernels need."""

from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis.layouts import contiguous_copy, example_offset, geometry
from frostfold.graph.nodes import arguments, aten, dtype, fake, rank, shape
from frostfold.rewriting.matchers.masks import triangle
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.attention import HIDDEN, restore_nans

#: On a GPU, fused attention raises unless each row of its operands starts at a multiple of this many bytes.
ATTENTION_ALIGNMENT = 16
_ROOTS = (aten.scaled_dot_product_attention,)
_OPERANDS = ("query", "key", "value")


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


@rule("attention-layout", _ROOTS, exact=False)
def lay_out_operands(g: Rewriter, node: Node) -> Replacement:
    """Copies an operand on which a GPU's fused kernel would raise, or which would leave it to the slow one."""
    given = arguments(node)
    if rank(node) != 4 or not all(_is_aligned(shape(given[name])[-1], node) for name in _OPERANDS):
        return None  # no layout gets it the fused kernel
    misfits = [name for name in _OPERANDS if not _has_aligned_rows(given[name])]
    if (mask := given["attn_mask"]) is not None and not _suits_as_mask(mask):
        misfits.append("attn_mask")
    if not misfits:
        return None
    return g.call_by_name(node.target, given | {name: contiguous_copy(g.call, given[name]) for name in misfits})


def _is_aligned(elements: Any, of: Node) -> bool:
    """Whether so many elements take a multiple of the kernel's alignment, at any size."""
    count = elements.node.expr if isinstance(elements, torch.SymInt) else elements
    return bool(count * dtype(of).itemsize % ATTENTION_ALIGNMENT == 0)


def _has_dense_rows(node: Node) -> bool:
    return shape(node)[-1:] in ((), (1,)) or geometry(fake(node))[1][-1] == 1


def _has_aligned_rows(node: Node) -> bool:
    # With an aligned width, a new contiguous tensor is aligned too, whatever its symbolic strides look like.
    if node.target is aten.clone.default and node.kwargs.get("memory_format") is torch.contiguous_format:
        return True
    steps = (example_offset(node), *fake(node).stride()[:-1])
    return _has_dense_rows(node) and all(_is_aligned(step, node) for step in steps)


def _suits_as_mask(node: Node) -> bool:
    """Torch itself pads the rows of a mask, and makes a new one from flags."""
    return _has_dense_rows(node) and (dtype(node) == torch.bool or _is_aligned(example_offset(node), node))
