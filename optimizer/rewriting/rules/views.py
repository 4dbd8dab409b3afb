"""Chains of reshapes and of permutes, and following an axis through them."""

import math

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import is_contiguous
from frostfold.graph.nodes import Shape, aten, dtype, fake, operand, packet, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import SHAPE_ONLY, Rewriter
from frostfold.rewriting.rule import Replacement, rule


def is_reshape(g: Rewriter, node: Node) -> bool:
    return g.op(node) in ops.RESHAPES and dtype(node) == dtype(operand(node))


def behind_views(g: Rewriter, node: Node) -> tuple[Node, list[Node]]:
    """The value that `node` is a reshaped or permuted form of, with those reshapes and permutes from the last back."""
    views = []
    while is_reshape(g, node) or g.op(node) in ops.PERMUTES:
        views.append(node)
        node = operand(node)
    return node, views


def permutation(node: Node) -> list[int]:
    """For each dimension of a permuting op's result, the dimension of its input."""
    count = rank(node)
    probe = torch.empty_strided([2] * count, [*range(1, count + 1)], device="meta")
    return [stride - 1 for stride in node.target(probe, *node.args[1:], **node.kwargs).stride()]  # type: ignore[operator]


def same_axis(sizes: Shape, axis: int, others: Shape) -> int | None:
    """The axis of a reshaped tensor that runs over the same elements as `axis`, if there is one."""
    inner = math.prod(sizes[axis + 1 :])
    matches = (dim for dim, size in enumerate(others) if size == sizes[axis] and math.prod(others[dim + 1 :]) == inner)
    return next(matches, None)


def axis_before(view: Node, axis: int) -> int | None:
    """Where an axis of a reshape's or permute's result lies in its input."""
    if packet(view) in ops.PERMUTES:
        return permutation(view)[axis]
    return same_axis(shape(view), axis, shape(operand(view)))


@rule("merge-views", ops.RESHAPES, exact=True)
def merge_reshapes(g: Rewriter, node: Node) -> Replacement:
    if not is_reshape(g, node):
        return None
    inner = operand(node)
    if shape(inner) == shape(node):
        return inner
    if not is_reshape(g, inner):
        return None
    source = operand(inner)
    # If the inner one copies for other readers, going around it would copy again.
    if len(inner.users) > 1 and not is_contiguous(fake(source)) and not ops.is_true_view(inner):
        return None
    if g.op(node) is aten.reshape and shape(source) != shape(node):
        return build.clone_with_input(g, node, source)
    return build.reshape(g, source, shape(node))


@rule("merge-views", ops.PERMUTES, exact=True)
def merge_permutes(g: Rewriter, node: Node) -> Replacement:
    inner, order = operand(node), permutation(node)
    if g.op(inner) in ops.PERMUTES:
        first = permutation(inner)
        return build.permute(g, operand(inner), [first[dim] for dim in order])
    return inner if order == sorted(order) else None


@rule(SHAPE_ONLY, (aten.reshape_as, aten.expand_as, aten.type_as), exact=True)
def spell_out_type(g: Rewriter, node: Node) -> Replacement:
    """`x.reshape_as(y)` takes nothing from `y` but what the graph already knows."""
    source, model = operand(node), operand(node, 1)
    if g.op(node) is aten.reshape_as:
        return build.reshape(g, source, shape(node))
    if g.op(node) is aten.expand_as:
        return g.call(aten.expand.default, source, [build.size(g, size, near=source) for size in shape(node)])
    is_known = source in g.sure_dtypes and model in g.sure_dtypes and fake(source).device == fake(model).device
    return build.cast(g, source, dtype(node)) if is_known else None


RULES = (spell_out_type, merge_reshapes, merge_permutes)
