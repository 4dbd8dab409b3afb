"""Weights that arrive quantized take the form of `graph/quantized.py`, which the engine reads. Their values stay."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.folding.partition import free_base
from frostfold.graph import marks
from frostfold.graph.input_rounding import LAYERS, mark_grid
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_tensor, operand, rank, shape
from frostfold.graph.quantized import Quantized, as_nibbles, decoded, read_quantized
from frostfold.rewriting import build
from frostfold.rewriting.matchers.quantization import DEQUANTIZERS, read_grid
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.quantized_activations import Spelling

NAME = "quantized-weight"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The engine takes the inputs of a group this many at a time.
_GROUP_UNIT = 8
# torchao moves int8 to uint8 by this much for some processors, and int4 to unsigned by that much.
_BYTE_OFFSET, _NIBBLE_OFFSET = 128, 8
# This many products of two bytes fit 32 bits.
_LONGEST_SUM = 65_536
_MOVES = ops.RESHAPES | ops.PERMUTES


def _value(g: Rewriter, given: Any) -> Tensor | None:
    return g.value(given) if isinstance(given, Node) else torch.tensor(given or 0, device="cpu")


def _decoded(g: Rewriter, source: Node, parts: Quantized[Tensor], sizes: tuple[int, ...]) -> Node:
    """The parts take their names from the weight behind `source`, which itself stays if it has the right form."""
    base = free_base(source)
    name = str(g.program.inputs[base].target).replace(".", "_") if base in g.program.inputs else source.name

    def stored(suffix: str, part: Tensor) -> Node:
        is_kept = base in g.program.tensors and part.is_set_to(g.program.tensors[base])
        return base if is_kept else g.add_weight(f"{name}_{suffix}", g.scratch.hold(part.contiguous()))

    whole, scales = stored("whole", parts.whole), stored("scales", parts.scales)
    zeros = None if parts.zeros is None else stored("zeros", parts.zeros)
    weight: Node = decoded(g.call, Quantized(whole, scales, parts.has_nibbles, parts.group, zeros), sizes)
    return weight


def _encoded(levels: Tensor, scales: Tensor, zeros: Tensor) -> Quantized[Tensor] | None:
    """The smallest form. `scales` and `zeros` are [output, group], and the zeros are whole."""
    low, high = map(int, levels.aminmax())
    group = levels[0].numel() // scales.shape[1]
    can_group = levels.dim() == 2 and group % _GROUP_UNIT == 0
    offsets = (int(zeros.min()) if zeros.min() == zeros.max() else 0, 0, _NIBBLE_OFFSET, _BYTE_OFFSET)
    limits = (_NIBBLE_OFFSET, _BYTE_OFFSET) if can_group else (_BYTE_OFFSET,)
    limit, offset = next((n, by) for n in limits for by in offsets if -n <= low - by and high - by < n)
    whole = (levels.short() - offset).to(torch.int8) if offset or levels.dtype != torch.int8 else levels
    has_nibbles, zeros = limit == _NIBBLE_OFFSET, zeros.half() - offset
    if not (has_nibbles or scales.shape[1] > 1 or zeros.any()):
        return Quantized(whole, scales.view(-1, *[1] * (levels.dim() - 1)))
    if levels.dim() != 2:
        return None
    whole = as_nibbles(operator.call, whole) if has_nibbles else whole
    return Quantized(whole, scales[..., None], has_nibbles, group, zeros[..., None] if zeros.any() else None)


@rule(NAME, DEQUANTIZERS, exact=True)
def adopt_dequantized(g: Rewriter, node: Node) -> Replacement:
    grid = read_grid(g, node, DEQUANTIZERS)
    if grid is None or rank(node) < 2 or dtype(node) not in _FLOATS or not g.constants.is_final(grid.input):
        return None
    sizes, scales, zeros = shape(node), _value(g, grid.scale), _value(g, grid.zero)
    counts = [size // extent for size, extent in zip(sizes, grid.block, strict=True)]
    is_by_row = counts[0] in (1, sizes[0]) and (len(sizes) == 2 or math.prod(counts[1:]) == 1)
    if scales is None or zeros is None or not is_by_row or scales.dtype not in _FLOATS:
        return None
    limits = torch.iinfo(dtype(grid.input))
    if zeros.is_floating_point() or int(zeros.min()) < limits.min or int(zeros.max()) > limits.max:
        return None
    scales, zeros = (
        (part.reshape(counts[:2]) if part.dim() else part).expand(sizes[0], counts[1]) for part in (scales, zeros)
    )
    parts = _encoded(g.evaluator.value(grid.input), scales.contiguous(), zeros)
    return build.cast(g, _decoded(g, grid.input, parts, sizes), dtype(node)) if parts else None


@rule(NAME, (aten.mm, aten.addmm), exact=True)
def product_to_linear(g: Rewriter, node: Node) -> Replacement:
    """x W^T + b, for a weight that has the form already."""
    given = arguments(node)
    source, bias = (given["mat1"], given["self"]) if "mat1" in given else (given["self"], None)
    matrix = given["mat2"]
    if g.op(matrix) not in ops.PERMUTES or read_quantized(operand(matrix), g.program.tensors) is None:
        return None
    is_transposed = fake(matrix).stride() == fake(operand(matrix)).stride()[::-1] != fake(operand(matrix)).stride()
    is_plain = bias is None or (shape(bias) == shape(node)[1:] and given["alpha"] == given["beta"] == 1)
    return g.call(aten.linear.default, source, operand(matrix), bias) if is_transposed and is_plain else None


@rule(NAME, (aten.embedding,), exact=True)
def decode_after_lookup(g: Rewriter, node: Node) -> Replacement:
    table = operand(node)
    parts = read_quantized(table, g.program.tensors)
    if parts is None or dtype(operand(node, 1)).is_floating_point:
        return None
    return build.cast(g, build.decoded_rows(g, node, parts, shape(table)[1]), dtype(node))


def _linear(g: Rewriter, source: Node, matrix: Node, scales: Tensor) -> Node | None:
    """In fp32, with a `matrix` of int8 that is [input, output]."""
    is_weight = dtype(matrix) == torch.int8 and rank(matrix) == 2 and 0 not in shape(matrix)
    if not is_weight or not g.constants.is_final(matrix) or g.program.device != "cpu":
        return None
    weight = _decoded(g, matrix, Quantized(g.evaluator.value(matrix).T, scales.view(-1, 1)), shape(matrix)[::-1])
    return g.call(aten.linear.default, source, weight)


@rule(NAME, (aten.mul,), exact=False)
def adopt_scaled_product(g: Rewriter, node: Node) -> Replacement:
    """(x Q) * scales"""
    product, factor = operand(node), node.args[1]
    if g.private_op(product) is not aten.mm or g.op(widened := operand(product, 1)) not in ops.CASTS:
        return None
    scales = _value(g, factor) if is_tensor(factor) and shape(factor) in ((1,), shape(node)[1:]) else None  # type: ignore[arg-type]
    if scales is None or scales.dtype not in _FLOATS or dtype(node) != dtype(product) or dtype(node) not in _FLOATS:
        return None
    source = build.cast(g, operand(product), torch.float32)
    result = _linear(g, source, operand(widened), scales.expand(shape(node)[1:]).contiguous())
    return result and build.cast(g, result, dtype(node))


@rule(NAME, ops.CASTS, exact=False)
def adopt_integer_product(g: Rewriter, node: Node) -> Replacement:
    """float(levels Q), in which the levels were only just made."""
    factors = _integer_factors(g, operand(node)) if dtype(node) in _FLOATS else None
    levels = factors and Spelling(g).spelled(factors[0])
    if factors is None or levels is None:
        return None
    ones = torch.ones(shape(node)[1], dtype=torch.float32, device="cpu")
    result = _linear(g, build.cast(g, levels, torch.float32), factors[1], ones)
    return result and build.cast(g, result, dtype(node))


def _integer_factors(g: Rewriter, node: Node) -> tuple[Node, Node] | None:
    """Of `A B`, or of `uint8(A + 128) B - 128 sum(B)`."""
    if g.op(node) is aten._int_mm:
        return operand(node), operand(node, 1)
    if g.op(node) is not aten.sub or node.kwargs or g.op(product := operand(node)) is not aten._int_mm:
        return None
    unsigned, matrix = operand(product), operand(product, 1)
    if g.op(unsigned) not in ops.CASTS or dtype(unsigned) != torch.uint8:
        return None
    widened, sums = _beside_offset(g, operand(unsigned), aten.add), _beside_offset(g, node.args[1], aten.mul)
    if g.op(widened) not in ops.CASTS or g.op(sums) is not aten.sum or tuple(sums.args[:2]) != (matrix, [0]):
        return None
    is_exact = dtype(operand(widened)) == torch.int8 and dtype(widened) == dtype(sums) == torch.int32
    return (operand(widened), matrix) if is_exact else None


def _beside_offset(g: Rewriter, node: Any, op: Any) -> Any:
    return operand(node) if g.op(node) is op and node.args[1:] == (_BYTE_OFFSET,) and not node.kwargs else None


@rule(NAME, (aten._weight_int4pack_mm_for_cpu,), exact=False)
def adopt_packed_product(g: Rewriter, node: Node) -> Replacement:
    """x ((levels - 8) * scales + shifts)^T"""
    source, packed, group, factors = arguments(node).values()
    both, bytes_ = g.value(factors), g.value(packed)
    levels = None if bytes_ is None else _unpacked(bytes_)
    if both is None or levels is None:
        return None
    scales, shifts = both.permute(2, 1, 0)[..., None]
    zeros = -shifts.float() / scales.float()
    if not zeros.isfinite().all():
        return None
    whole = as_nibbles(operator.call, levels.to(torch.int8) - _NIBBLE_OFFSET)
    parts = Quantized(whole, scales, has_nibbles=True, group=group, zeros=zeros if zeros.any() else None)
    weight = _decoded(g, packed, parts, tuple(levels.shape))
    return build.cast(g, g.call(aten.linear.default, build.cast(g, source, torch.float32), weight), dtype(node))


def _unpacked(packed: Tensor) -> Tensor | None:
    """Torch packs blocks of outputs, in a way that depends on the processor. The right way packs them as they were."""
    outputs, inputs = len(packed), 2 * packed.shape[1]
    for block in (block for block in (64, 32) if outputs % block == 0):
        pairs = packed.reshape(-1, inputs, block // 2)
        for nibbles in (torch.cat([pairs & 15, pairs >> 4], 2), torch.stack([pairs & 15, pairs >> 4], 3).flatten(2)):
            levels = nibbles.mT.reshape(outputs, inputs)
            if torch.equal(aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1), packed):
                return levels
    return None


def _grid_of(g: Rewriter, node: Any) -> float | None:
    while g.op(node) in _MOVES:
        node = operand(node)
    return marks.ON_GRID.get(node) if g.op(node) else None


def _could_multiply_levels(g: Rewriter, layer: Node) -> bool:
    if layer.target not in LAYERS or dtype(layer) != torch.float32 or marks.LOW_PRECISION.is_on(layer):
        return False
    parts = read_quantized(weight := operand(layer, 1), g.program.tensors)
    is_plain = parts is not None and dtype(parts.whole) == torch.int8 and parts.rotation is None
    return is_plain and math.prod(shape(weight)[1:]) <= _LONGEST_SUM and g.program.device == "cpu"


@rule(NAME, {op.overloadpacket for op in LAYERS}, exact=True)
def mark_rounded_input(g: Rewriter, node: Node) -> Replacement:
    """The engine can then multiply integers, and lose nothing."""
    step = _grid_of(g, operand(node))
    if step is None or not _could_multiply_levels(g, node):
        return None
    mark_grid(layer := build.clone_with_input(g, node, operand(node)), step)
    return layer


@rule(NAME, (aten.linear,), exact=False)
def scale_rows_afterwards(g: Rewriter, node: Node) -> Replacement:
    """(levels * scale) W^T = (levels W^T) * scale, where the scale is not known before the call."""
    source, weight, bias = arguments(node).values()
    if g.op(source) is not aten.mul or _grid_of(g, levels := operand(source)) != 1:
        return None
    scale = source.args[1]
    if not is_tensor(scale) or shape(scale)[-1:] != (1,) or not _could_multiply_levels(g, node):
        return None
    result = g.call(aten.mul.Tensor, g.call(aten.linear.default, levels, weight), scale)
    return build.add(g, result, bias)


RULES = (
    adopt_dequantized,
    product_to_linear,
    decode_after_lookup,
    adopt_scaled_product,
    adopt_integer_product,
    adopt_packed_product,
    mark_rounded_input,
    scale_rows_afterwards,
)
