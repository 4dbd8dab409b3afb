"""Fewer calls around attention, on any device. The portable target keeps the forms that other tools recognise."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from frostfold.analysis.dtypes import Certainty
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_getitem, is_static, is_tensor, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule


@rule("shared-mask", (aten.scaled_dot_product_attention,), exact=True)
def convert_mask_once(g: Rewriter, node: Node) -> Replacement:
    """Attention turns a boolean mask into an additive one on every call. Layers can share that work."""
    given = arguments(node)
    mask = given["attn_mask"]
    if mask is None or dtype(mask) != torch.bool or mask not in g.sure_dtypes or len(mask.users) < 2:
        return None
    # The additive mask must have the dtype that the queries have when the program runs.
    readers = [
        user
        for user in mask.users
        if g.op(user) is g.op(node) and dtype(user) == dtype(node) and operand(user) in g.sure_dtypes
    ]
    if node not in readers or not g.effects.returned.isdisjoint(readers):
        return None
    additive = g.call(aten.where.self, mask, *(build.full(g, [], value, like=node) for value in (0.0, -math.inf)))
    return {reader: g.call_by_name(reader.target, arguments(reader) | {"attn_mask": additive}) for reader in readers}


@dataclass(frozen=True)
class _Rotation:
    """`node` rotates `input` by the angles of these tables."""

    node: Node
    input: Node
    cos: Node
    sin: Node


def _is_half(g: Rewriter, node: Node, whole: Node, index: int) -> bool:
    half = shape(whole)[-1] // 2
    if not g.private_op(node) or shape(node) != (*shape(whole)[:-1], half):
        return False
    if is_getitem(node):
        pieces = operand(node)
        is_split = g.op(pieces) in (aten.chunk, aten.split, aten.split_with_sizes)
        return is_split and len(fake(pieces)) == 2 and node.args[1:] == (index,) and operand(pieces) is whole
    given = arguments(node) if g.op(node) is aten.slice else {}
    return given.get("self") is whole and given["step"] == 1 and (given["start"] or 0) == index * half


def _read_rotation(g: Rewriter, node: Node) -> _Rotation | None:
    """x cos + cat(-x2, x1) sin, where x1 and x2 are the halves of x."""
    if g.op(node) is not aten.add or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    direct, turned = node.all_input_nodes
    if any(g.private_op(term) is not aten.mul or not all(map(is_tensor, term.args)) for term in (direct, turned)):
        return None
    (source, cos), (swapped, sin) = ((operand(term), operand(term, 1)) for term in (direct, turned))
    if g.private_op(swapped) is not aten.cat or not shape(source) == shape(swapped) == shape(node):
        return None
    halves, width = arguments(swapped)["tensors"], shape(source)[-1]
    if len(halves) != 2 or not is_static([width]) or width % 2 or shape(sin)[-1:] != (width,):
        return None
    if {dtype(value) for value in (source, cos, sin)} != {torch.float32} or g.private_op(halves[0]) is not aten.neg:
        return None
    if g.sure_dtypes.certainty(source) < Certainty.AT_LEAST:  # the fp32 signs would widen a narrower input
        return None
    is_turn = _is_half(g, operand(halves[0]), source, 1) and _is_half(g, halves[1], source, 0)
    return _Rotation(node, source, cos, sin) if is_turn else None


def _rotate(g: Rewriter, source: Node, like: _Rotation) -> Node:
    half = shape(source)[-1] // 2
    signs = g.call(aten.cat.default, [build.full(g, [half], sign, like=source) for sign in (-1.0, 1.0)])
    swapped = g.call(aten.roll.default, source, [half], [-1])
    return g.call(
        aten.addcmul.default, build.multiply(g, source, like.cos), swapped, build.multiply(g, like.sin, signs)
    )


def _rotation_of(g: Rewriter, value: Node) -> _Rotation | None:
    found = (_read_rotation(g, reader) for user in value.users for reader in user.users)
    return next((rotation for rotation in found if rotation and rotation.input is value), None)


def _rotate_together(g: Rewriter, first: _Rotation) -> dict[Node, Node] | None:
    """If the first two pieces of a split are rotated alike, rotate them before they are split."""
    if not is_getitem(first.input) or first.input.args[1] != 0:
        return None
    pieces = operand(first.input)
    if g.op(pieces) is not aten.split_with_sizes:
        return None
    whole, sizes, dim = arguments(pieces).values()
    items = {user.args[1]: user for user in pieces.users}
    second = _rotation_of(g, items[1]) if 1 in items else None
    if second is None or (second.cos, second.sin) != (first.cos, first.sin) or not is_static(sizes):
        return None
    from_end = rank(whole) - dim % rank(whole)
    tables_broadcast = all(rank(table) < from_end or shape(table)[-from_end] == 1 for table in (first.cos, first.sin))
    if from_end == 1 or not tables_broadcast:
        return None
    others = {index: item for index, item in items.items() if index not in (0, 1)}
    if not g.effects.returned.isdisjoint([first.node, second.node, *others.values()]):
        return None
    both, *rest = build.split(g, whole, [sum(sizes[:2]), *sizes[2:]], dim)
    rotated = build.split(g, _rotate(g, both, first), sizes[:2], dim)
    moved = {others[index]: piece for index, piece in enumerate(rest, 2) if index in others}
    return {first.node: rotated[0], second.node: rotated[1]} | moved


@rule("short-rotary", (aten.add,), exact=False)
def shorten_rotary(g: Rewriter, node: Node) -> Replacement:
    """One rotation takes three ops instead of seven. Queries and keys that lie side by side share those three."""
    rotation = _read_rotation(g, node)
    if rotation is None:
        return None
    return _rotate_together(g, rotation) or _rotate(g, rotation.input, rotation)


RULES = (convert_mask_once, shorten_rotary)
