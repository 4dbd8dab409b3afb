"""Recognises masks that hold one value on and below the diagonal and another above it, at any size."""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, is_tensor, operand, rank, shape
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rules.views import is_reshape, same_axis

#: The values below and above, as a tensor of two elements, so that torch's own ops can be applied to both.
Triangle = torch.Tensor

_FILLED = {aten.ones: 1, aten.new_ones: 1, aten.ones_like: 1, aten.zeros: 0, aten.new_zeros: 0, aten.zeros_like: 0}
_FILLED_WITH_ARGUMENT = ops.named("full new_full full_like")
# The ops that masks are made with. They are run on the two values of a triangle.
_MASK_OPS = ops.named(
    "eq ne logical_not bitwise_not to _to_copy type_as masked_fill where mul rsub __and__ bitwise_and logical_and"
)
_COMPARISONS = {aten.le: operator.le, aten.lt: operator.lt, aten.ge: operator.ge, aten.gt: operator.gt}
_DEEPEST = 12


def triangle(g: Rewriter, node: Node, depth: int = 0) -> Triangle | None:
    """If the two values differ, the last two dimensions of `node` are real rows and columns, not broadcast ones."""
    if not is_tensor(node) or depth > _DEEPEST:
        return None
    if (constant := g.value(node)) is not None:
        return _of_value(constant)
    op = g.op(node)
    if op is None or not isinstance(node.target, torch._ops.OpOverload):
        return None
    given = arguments(node)
    if op in _FILLED or op in _FILLED_WITH_ARGUMENT:
        value: Any = given.get("fill_value", _FILLED.get(op))
        return None if isinstance(value, Node) else torch.full((2,), value, dtype=dtype(node))
    if op in _COMPARISONS:
        return _compared_positions(g, node)
    if op in _MASK_OPS:
        return _elementwise(g, node, depth)
    if op not in (aten.tril, aten.triu, aten.slice, aten.expand, aten.unsqueeze, aten.reshape):
        return None
    inner = triangle(g, operand(node), depth + 1)
    if inner is None:
        return None
    if op in (aten.tril, aten.triu):
        zeroed, diagonal = ([False, True], 0) if op is aten.tril else ([True, False], 1)
        return inner.masked_fill(torch.tensor(zeroed), 0) if given["diagonal"] == diagonal else None
    keeps_corner = op is aten.slice and given["start"] in (None, 0) and given["step"] == 1
    return inner if keeps_corner or is_uniform(inner) or shape(node)[-2:] == shape(operand(node))[-2:] else None


def is_uniform(values: Triangle) -> bool:
    return bool(values[0] == values[1])


def _of_value(value: torch.Tensor) -> Triangle | None:
    if value.numel() == 0:
        return None
    matrices = torch.atleast_2d(value)
    below, above = matrices.flatten()[0], matrices[..., 0, -1].flatten()[0]
    expected = torch.where(torch.ones(matrices.shape[-2:], dtype=torch.bool).tril(), below, above)
    return torch.stack([below, above]) if bool((matrices == expected).all()) else None


def _elementwise(g: Rewriter, node: Node, depth: int) -> Triangle | None:
    values = {}
    for source in node.all_input_nodes:
        if ops.reads_only_metadata(node, source):
            values[source] = torch.empty(2, dtype=dtype(source))
            continue
        inner = triangle(g, source, depth + 1)
        if inner is None or not (is_uniform(inner) or shape(source)[-2:] == shape(node)[-2:]):
            return None
        values[source] = inner if rank(source) else inner[0]
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    op: Any = node.target
    result: Triangle = op(*args, **kwargs).cpu().expand(2)
    return result


def _compared_positions(g: Rewriter, node: Node) -> Triangle | None:
    """column <= row, in any spelling."""
    left, right = (_positions(g, side, shape(node)) for side in node.args[:2])
    if left is None or right is None:
        return None
    left.subtract(right)
    offset, column, row = (left.pop(axis, 0) for axis in (0, -1, -2))
    if any(left.values()) or column != -row:
        return None
    on_diagonal, above = (_COMPARISONS[g.op(node)](offset + column * distance, 0) for distance in (0, 1))
    return torch.tensor([on_diagonal, above]) if on_diagonal != above else None


def _positions(g: Rewriter, value: Any, within: tuple[Any, ...]) -> Counter[int] | None:
    """An integer tensor as a sum of its own indices: the factor of each axis from the end, and at 0 a constant."""
    if not isinstance(value, Node):
        return Counter({0: value}) if isinstance(value, int) else None
    if not is_tensor(value) or dtype(value) != torch.int64:
        return None
    found, op = None, g.op(value)
    if op is aten.arange:
        given = arguments(value)
        found = Counter({-1: 1}) if (given.get("start", 0), given.get("step", 1)) == (0, 1) else None
    elif op in (aten.add, aten.sub) and arguments(value)["alpha"] == 1:
        found, other = (_positions(g, term, shape(value)) for term in value.args[:2])
        if found is None or other is None:
            return None
        if op is aten.add:
            found.update(other)
        else:
            found.subtract(other)
    elif is_reshape(g, value) and (inner := _positions(g, operand(value), shape(operand(value)))) is not None:
        before, found = shape(operand(value)), Counter({0: inner.pop(0, 0)})
        for axis, factor in inner.items():
            if (moved := same_axis(before, axis % len(before), shape(value))) is None:
                return None
            found[moved - rank(value)] = factor
    # An index of size one is not that of the dimension that it is broadcast along.
    if found is None or any(axis and shape(value)[axis] != within[axis] for axis in found):
        return None
    return found
