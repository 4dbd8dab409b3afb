"""The form that a quantized weight takes in a graph: stored integers, and the ATen ops that decode them.

    weight = hadamard @ ((whole - zeros) * scales)

Stock torch runs those ops on every call. The engine reads them back with `read_quantized`, and runs none of them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.common.op_traits import Trait
from frostfold.graph.nodes import ancestors, arguments, aten, dtype, has, is_static, is_tensor, operand, rank, shape

#: Runs an op or adds it to a graph, so that what is measured is what is built.
Call = Callable[..., Any]
_Part = TypeVar("_Part", Node, Tensor)

#: The widths that a rotation may have. One stands for none.
ROTATIONS = (1, 16, 32, 64)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Quantized(Generic[_Part]):
    """The weight of a linear layer, or of a conv that is not transposed. Its parts are nodes or tensors."""

    #: int8 or int16, in the weight's shape. If it holds nibbles, it is int8 and its rows are half as long.
    whole: _Part
    #: [output, 1, ...] in the weight's rank. For a linear layer in groups: [output, group, 1].
    scales: _Part
    #: Each byte holds two signed numbers of four bits, the earlier one in its low half. Only in groups.
    has_nibbles: bool = False
    #: The inputs that share a scale, or None if all of an output's do.
    group: int | None = None
    #: In the shape of the scales. Only in groups.
    zeros: _Part | None = None
    #: The matrix that `hadamard` gives. It mixes each block of input channels.
    rotation: _Part | None = None


def hadamard(width: int) -> Tensor:
    """Sylvester's matrix, scaled to be its own inverse."""
    signs = [[-1.0 if (row & column).bit_count() % 2 else 1.0 for column in range(width)] for row in range(width)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu") / math.sqrt(width)


def rotated(call: Call, weight: Any, sizes: Sequence[int], rotation: Any, width: int) -> Any:
    """Mixes each block of input channels. Doing so twice gives the weight back."""
    taps = math.prod(sizes[2:])
    if taps == 1:  # as one product, where `matmul` would run one for each block
        mixed = call(aten.inner.default, call(aten.reshape.default, weight, [-1, width]), rotation)
    else:
        mixed = call(aten.matmul.default, rotation, call(aten.reshape.default, weight, [-1, width, taps]))
    return call(aten.reshape.default, mixed, list(sizes))


def as_nibbles(call: Call, whole: Any) -> Any:
    """Packs a matrix of int8 from -8 to 7."""
    low, high = (call(aten.slice.Tensor, whole, 1, start, None, 2) for start in (0, 1))
    low, high = call(aten.bitwise_and.Scalar, low, 15), call(aten.bitwise_left_shift.Tensor_Scalar, high, 4)
    return call(aten.bitwise_or.Tensor, low, high)


def decoded(call: Call, parts: Quantized[Any], sizes: Sequence[int]) -> Any:
    """The weight in fp32. The first of its `sizes` may be -1, for rows that an embedding has looked up."""
    levels = parts.whole
    if parts.has_nibbles:
        raised = call(aten.bitwise_left_shift.Tensor_Scalar, levels, 4)
        halves = [call(aten.bitwise_right_shift.Tensor_Scalar, byte, 4) for byte in (raised, levels)]
        levels = call(aten.stack.default, halves, -1)
    if parts.group:
        levels = call(aten.reshape.default, levels, [sizes[0], sizes[1] // parts.group, parts.group])
    if parts.zeros is not None:
        levels = call(aten.sub.Tensor, levels, _in_fp32(call, parts.zeros))
    weight = call(aten.mul.Tensor, levels, _in_fp32(call, parts.scales))
    if parts.rotation is not None:
        return rotated(call, weight, sizes, parts.rotation, len(_value(parts.rotation)))
    return call(aten.reshape.default, weight, list(sizes)) if parts.group else weight


def _value(part: Node | Tensor) -> Tensor:
    value: Tensor = part.meta["val"] if isinstance(part, Node) else part
    return value


def _in_fp32(call: Call, part: Any) -> Any:
    return part if _value(part).dtype == torch.float32 else call(aten._to_copy.default, part, dtype=torch.float32)


class _OtherForm(Exception):
    """The nodes are not those that `decoded` builds."""


def read_quantized(weight: Node, stored: Collection[Node]) -> Quantized[Node] | None:
    """The parts of a weight that `decoded` built from `stored` placeholders. A cast to 16 bits may follow it."""
    if weight in stored or not is_tensor(weight) or rank(weight) < 2 or not is_static(shape(weight)):
        return None
    try:
        parts = _read(weight)
    except _OtherForm:
        return None
    leaves = (node for node in ancestors([weight]) if not node.all_input_nodes)
    return parts if all(leaf in stored for leaf in leaves) else None


def _expect(holds: object) -> None:
    if not holds:
        raise _OtherForm


def _read(weight: Node) -> Quantized[Node]:
    sizes = shape(weight)
    _expect(0 not in sizes and dtype(weight) in _FLOATS)
    product, rotation = _before_reshapes(_before_cast(weight)), None
    if product.target in (aten.inner.default, aten.matmul.default):
        is_inner = product.target is aten.inner.default
        blocks, rotation = _operands(product) if is_inner else _operands(product)[::-1]
        _expect(rotation.op == "placeholder" and rank(rotation) == 2)
        width = shape(rotation)[0]
        _expect(width in ROTATIONS and shape(rotation) == (width, width) and sizes[1] % width == 0)
        _expect(((*shape(blocks)[1:], 1) if is_inner else shape(blocks)[1:]) == (width, math.prod(sizes[2:])))
        product = _before_reshapes(blocks)
    _expect(product.target is aten.mul.Tensor and dtype(product) == torch.float32)
    levels, scales = _operands(product)
    _expect(shape(levels) == shape(product))
    if shape(product) == sizes:
        _expect(levels.op == "placeholder" and dtype(levels) in (torch.int8, torch.int16))
        return Quantized(levels, _factors(scales, (sizes[0], *(1 for _ in sizes[1:]))), rotation=rotation)

    _expect(len(sizes) == 2 and rank(product) == 3 and shape(product)[0] == sizes[0])
    per_group, zeros = (*shape(product)[:2], 1), None
    if levels.target is aten.sub.Tensor:
        _expect(dtype(levels) == torch.float32)
        levels, offsets = _operands(levels)
        _expect(shape(levels) == shape(product))
        zeros = _factors(offsets, per_group)
    levels = _before_reshapes(levels)
    has_nibbles = levels.target is aten.stack.default
    whole = _bytes_of(levels) if has_nibbles else levels
    _expect(whole.op == "placeholder" and dtype(whole) == torch.int8)
    _expect(shape(whole) == (sizes[0], sizes[1] // 2 if has_nibbles else sizes[1]))
    return Quantized(whole, _factors(scales, per_group), has_nibbles, shape(product)[2], zeros, rotation)


def _operands(node: Node) -> tuple[Node, Node]:
    _expect(len(node.args) == 2 and not node.kwargs and all(map(is_tensor, node.args)))
    return operand(node, 0), operand(node, 1)


def _before_reshapes(node: Node) -> Node:
    while has(node, Trait.RESHAPE) and dtype(operand(node)) == dtype(node):
        node = operand(node)
    return node


def _before_cast(node: Node) -> Node:
    return operand(node) if node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"} else node


def _factors(node: Node, sizes: tuple[int, ...]) -> Node:
    source = _before_cast(node)
    _expect(source.op == "placeholder" and shape(source) == sizes)
    _expect(dtype(node) == torch.float32 and dtype(source) in _FLOATS)
    return source


def _bytes_of(stack: Node) -> Node:
    halves, dim = arguments(stack).values()
    _expect(len(halves) == 2 and dim in (-1, rank(stack) - 1))
    raised, whole = (_before_shift(half, aten.bitwise_right_shift.Tensor_Scalar) for half in halves)
    _expect(_before_shift(raised, aten.bitwise_left_shift.Tensor_Scalar) is whole)
    return whole


def _before_shift(node: Node, shift: Any) -> Node:
    _expect(node.target is shift and node.args[1:] == (4,))
    return operand(node)
