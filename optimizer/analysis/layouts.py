"""Comparing and restoring the strides of fake values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx import Node
from torch.fx.node import map_arg

from frostfold.analysis import ops
from frostfold.common.op_traits import Trait
from frostfold.graph import marks
from frostfold.graph.nodes import SYMBOLIC_SCALARS, aten, dtype, example, fake, has, is_getitem, is_tensor, packet
from frostfold.graph.tensors import materialized_strides, outermost_first, same_layout


def geometry(value: torch.Tensor) -> tuple[list[int], list[int]]:
    """Sizes and strides at the example's sizes. The order of dimensions in memory is the same at any other."""
    return [*map(example, value.shape)], [*map(example, value.stride())]


def example_offset(node: Node) -> int:
    """Where a tensor starts in its storage, at the example's sizes. Fake values do not record that."""

    def on_meta(value: Any) -> Any:
        if has(value, Trait.VIEW, Trait.RESHAPE) or (is_getitem(value) and has(value.args[0], Trait.VIEW)):
            return value.target(*map_arg(value.args, on_meta), **map_arg(value.kwargs, on_meta))
        if is_tensor(value):
            return torch.empty_strided(*geometry(fake(value)), dtype=dtype(value), device="meta")
        return example(fake(value))

    try:
        return int(on_meta(node).storage_offset())
    except (RuntimeError, TypeError):  # a size that depends on data has no example
        return 0


def has_same_layout(one: Any, other: Any) -> bool:
    if isinstance(one, (list, tuple)):
        return all(map(has_same_layout, one, other))
    return not isinstance(one, torch.Tensor) or same_layout(*geometry(one), geometry(other)[1])


def hints_at_other_format(one: Any, other: Any) -> bool:
    """Kernels choose the layout of their result by strides, even by those of dimensions of size one."""
    if not isinstance(one, torch.Tensor) or one.dim() not in (4, 5) or geometry(one) == geometry(other):
        return False
    blanks = (torch.empty_strided(*geometry(value), device="meta") for value in (one, other))
    return len(set(map(suggest_memory_format, blanks))) > 1


def is_dense(value: torch.Tensor) -> bool:
    sizes, strides = geometry(value)
    return same_layout(sizes, strides, materialized_strides(sizes, strides))


def is_in_order(value: torch.Tensor, order: list[int]) -> bool:
    """Whether the value is dense, with its dimensions in this order from outermost to innermost."""
    sizes, strides = geometry(value)
    expected = [math.prod(sizes[inner] for inner in order[order.index(dim) + 1 :]) for dim in sorted(order)]
    return same_layout(sizes, strides, expected)


def is_contiguous(value: torch.Tensor) -> bool:
    return is_in_order(value, list(range(value.dim())))


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def is_channels_last(value: torch.Tensor) -> bool:
    return value.dim() > 2 and is_in_order(value, channels_last_order(value.dim()))


def ignores_input_layout(node: Node) -> bool:
    return has(node, Trait.SETS_LAYOUT) or isinstance(fake(node), SYMBOLIC_SCALARS)


def has_predictable_layout(node: Node) -> bool:
    """Whether the fake kernel gives the strides that the real one does."""
    if packet(node) is aten.masked_fill:
        return False  # the real kernel starts from a contiguous copy
    return ops.is_elementwise(node) or is_getitem(node) or has(node, Trait.VIEW, Trait.RESHAPE, Trait.CAST)


def restride(call: Callable[..., Node], node: Node, like: torch.Tensor) -> Node:
    """A dense copy of `node` whose dimensions lie in memory in the order of `like`."""

    def packed(value: Node, **layout: torch.memory_format) -> Node:
        if not layout and is_contiguous(fake(value)) and hints_at_other_format(like, fake(node)):
            return contiguous_copy(call, value)
        return _kept_for_its_layout(call(aten.contiguous.default, value, **layout))

    if is_contiguous(like):
        return packed(node)
    if like.dim() == 4 and is_channels_last(like):
        return packed(node, memory_format=torch.channels_last)
    order = outermost_first(geometry(like)[1])
    return call(aten.permute.default, packed(call(aten.permute.default, node, order)), inverse(order))


def contiguous_copy(call: Callable[..., Node], node: Node) -> Node:
    """Also of a tensor that `contiguous` would pass, for its offset or for the strides of dimensions of size one."""
    return _kept_for_its_layout(call(aten.clone.default, node, memory_format=torch.contiguous_format))


def _kept_for_its_layout(copy: Node) -> Node:
    copy.meta["custom"] = {}  # it is no part of the layer whose marks it inherited
    marks.RESTORES_LAYOUT.set(copy, True)
    return copy


def inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in sorted(order)]
