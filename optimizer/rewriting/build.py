"""Short ways to build common nodes. Each skips the node where it would do nothing."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import Size, aten, dtype, fake, operand, rank, shape
from frostfold.graph.quantized import Quantized, decoded
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal


def size(g: Rewriter, wanted: Size, near: Node) -> Any:
    """A size as an argument: an int, or a node that reads it from an input or from `near`."""
    if isinstance(wanted, int) or wanted.is_Integer:
        return int(wanted)
    for holder in g.steady_inputs:
        if wanted in shape(holder):
            return g.call(aten.sym_size.int, holder, shape(holder).index(wanted))
    if wanted.is_Mul and all(factor.is_Integer or not factor.is_number for factor in wanted.args):
        return reduce(lambda a, b: g.call(operator.mul, a, b), (size(g, factor, near) for factor in wanted.args))
    if wanted in shape(near):
        return g.call(aten.sym_size.int, near, shape(near).index(wanted))
    raise Refusal(
        f"the size {wanted} cannot be read from any input", Dimensions(g.program).how_to_pin(wanted.free_symbols)
    )


def reshape(g: Rewriter, node: Node, sizes: Sequence[Size]) -> Node:
    if shape(node) == tuple(sizes):
        return node
    return g.call(aten.reshape.default, node, [size(g, wanted, node) for wanted in sizes])


def permute(g: Rewriter, node: Node, order: Sequence[int]) -> Node:
    moved = [dim for dim, source in enumerate(order) if dim != source]
    if len(moved) == 2:
        return g.call(aten.transpose.int, node, *moved)
    return g.call(aten.permute.default, node, list(order)) if moved else node


def transpose(g: Rewriter, node: Node) -> Node:
    return g.call(aten.transpose.int, node, rank(node) - 2, rank(node) - 1)


def cast(g: Rewriter, node: Node, to: torch.dtype) -> Node:
    return node if dtype(node) == to else g.call(aten._to_copy.default, node, dtype=to)


def widen(g: Rewriter, node: Node) -> Node:
    """Weight arithmetic is done in at least fp32, and rounded once at the end."""
    return cast(g, node, torch.promote_types(dtype(node), torch.float32))


def full(g: Rewriter, sizes: Sequence[int], value: Any, like: Node) -> Node:
    return g.call(aten.full.default, list(sizes), value, dtype=dtype(like), device=fake(like).device)


def add(g: Rewriter, left: Node | None, right: Node | None) -> Node | None:
    """None stands for zero."""
    return g.call(aten.add.Tensor, left, right) if left and right else left or right


def multiply(g: Rewriter, node: Node, factor: Node | float | None) -> Node:
    """None stands for one."""
    return node if factor is None or factor == 1 else g.call(aten.mul.Tensor, node, factor)


def split(g: Rewriter, node: Node, sizes: Sequence[int], dim: int) -> list[Node]:
    pieces = g.call(aten.split_with_sizes.default, node, list(sizes), dim)
    return [g.call(operator.getitem, pieces, position) for position in range(len(sizes))]


def clone_with_input(g: Rewriter, node: Node, source: Node) -> Node:
    """The same op with the same arguments, on another first input."""
    return g.call(node.target, source, *node.args[1:], **node.kwargs)


def decoded_rows(g: Rewriter, lookup: Node, table: Quantized[Node], width: int) -> Node:
    """The result of an embedding in fp32. Only the rows that it looks up are decoded."""
    indices = g.call(aten.reshape.default, operand(lookup, 1), [-1])
    whole = g.call(aten.embedding.default, table.whole, indices)
    scales = g.call(aten.index_select.default, table.scales, 0, indices)
    zeros = table.zeros and g.call(aten.index_select.default, table.zeros, 0, indices)
    rows = decoded(g.call, replace(table, whole=whole, scales=scales, zeros=zeros), (-1, width))
    return g.call(aten.reshape.default, rows, [size(g, extent, operand(lookup, 1)) for extent in shape(lookup)])
