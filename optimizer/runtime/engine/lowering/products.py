"""Linear layers and matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from frostfold.runtime.engine.kernels.grouped_product import GroupedProduct
from frostfold.runtime.engine.kernels.product import Product
from frostfold.runtime.engine.kernels.short_product import ShortProduct
from frostfold.runtime.engine.kernels.tile import Groups, Tile, most_vectors, steps_per_word
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import Builder, lowers
from frostfold.runtime.engine.lowering.encoded import Encoded, rounded
from frostfold.runtime.engine.plan.expressions import Apply, Computed, Expression, apply, with_views
from frostfold.runtime.engine.plan.sizes import Size, evaluate, is_static, round_up
from frostfold.runtime.engine.plan.views import View

# The sum is counted in words of 32 bits.
_LONGEST_SHORT_SUM, _FEWEST_SHORT_ROWS = 160, 48
# With this many rows, unpacking int8 to int16 for each tile costs more than reading twice the bytes.
_MANY_ROWS = 48


def panels_of(b: Builder, matrix: View, batch_rank: int) -> tuple[View, Tile]:
    """For a right operand of [batch, column, taps and steps]. One that is no weight is laid out on each call."""
    if weights.is_weight(matrix):
        return weights.packed(b, matrix, batch_rank)
    *batch, columns = matrix.sizes[: batch_rank + 1]
    vectors = weights.panel_vectors(b.machine, columns) if is_static(columns) else most_vectors(b.machine)
    width = vectors * b.machine.lanes
    rows, extra = matrix.move(batch_rank, -1), round_up(columns, width) - columns
    if extra != 0:
        margins = [(0, 0)] * (rows.rank - 1) + [(0, extra)]
        rows = b.pad(rows, margins, 0.0, torch.float32, range(rows.rank))
    rows = b.reshape(b.as_rows(rows), (*batch, math.prod(rows.sizes[batch_rank:-1]), columns + extra))
    return rows.unflatten(-1, (columns + width - 1) // width, width).move(-2, -3), Tile(vectors)


def operand_dtype(b: Builder, weight: Encoded) -> torch.dtype:
    """What the tile multiplies in."""
    values = weight.values
    is_in_pairs = weights.is_weight(values) and values.dtype == torch.bfloat16 and values.sizes[1] % 2 == 0
    if is_in_pairs and b.machine.has_bf16_products:
        return torch.bfloat16
    return weight.levels_dtype(b) or torch.float32


def panels_for(b: Builder, matrix: View, batch_rank: int, operand: torch.dtype, rows: Size) -> tuple[View, Tile]:
    """With a tile that multiplies in `operand`."""
    if operand == torch.int16 and evaluate(rows) >= _MANY_ROWS:
        panels, tile = weights.packed(b, matrix, batch_rank, torch.int16)
    else:
        panels, tile = panels_of(b, matrix, batch_rank)
    return panels, replace(tile, operand=operand)


def source_for(b: Builder, x: View, weight: Encoded, tile: Tile) -> tuple[View, Expression]:
    """An input whose channels are last, as the tile reads it, and what then turns the sums into the layer's result."""
    if tile.operand.is_floating_point:
        return b.as_rows(x, tile.operand), weight.scaled(b, Computed())
    return rounded(b, x, weight, tile.operand, tile.parts)


def add_product(b: Builder, output: View, epilogue: Expression, source: View, panels: View, tile: Tile) -> View:
    product = Product(output, epilogue, source, panels, tile)
    steps, rows = source.sizes[output.rank - 1 :], math.prod(output.sizes[panels.rank - 3 : -1])
    longest = _LONGEST_SHORT_SUM * steps_per_word(tile.operand)
    is_short = is_static(*steps, output.sizes[-1]) and math.prod(steps) <= longest
    if is_short and product.is_resident and evaluate(rows) >= _FEWEST_SHORT_ROWS:
        return b.add(ShortProduct(output, epilogue, source, panels))
    return b.add(product)


def with_bias(b: Builder, result: Expression, bias: View | None, sizes: Sequence[Size]) -> Expression:
    """A layer's epilogue, with all its views in these sizes."""
    if bias is not None:
        is_scaled = isinstance(result, Apply) and result.function == "mul"
        result = apply("fma", *result.operands, bias) if is_scaled else apply("add", result, bias)  # type: ignore[union-attr]
    return with_views(result, lambda view: b.broadcast(view, sizes))


@lowers("linear")
def linear(b: Builder, x: View, given: View | Encoded, bias: View | None) -> View:
    weight = Encoded.of(given)
    b.require_floats(x, weight, bias)
    b.require(len(weight.sizes) == 2 and x.rank > 0, "its weight is no matrix")
    b.require_equal(x.sizes[-1], weight.sizes[1])
    output = b.temporary((*x.sizes[:-1], weight.sizes[0]), b.dtype)
    if weight.has_groups:
        return _in_groups(b, x, weight, bias, output)
    operand = operand_dtype(b, weight)
    matrix = weight.unrotated(b) if operand.is_floating_point else weight.values
    panels, tile = panels_for(b, matrix, 0, operand, math.prod(x.sizes[:-1]))
    source, result = source_for(b, x, weight, tile)
    return add_product(b, output, with_bias(b, result, bias, output.sizes), source, panels, tile)


def _in_groups(b: Builder, x: View, weight: Encoded, bias: View | None, output: View) -> View:
    assert weight.scales is not None
    operand, size = operand_dtype(b, weight), weight.sizes[1] // weight.scales.sizes[1]
    b.require(size % 8 == 0, "its groups are no multiple of eight")
    b.require(weight.rotation == 1 or operand == torch.int16, "its groups are rotated")
    panels, tile = weights.packed(b, weight.values)
    scales = weights.packed_factors(b, weight.scales)
    zeros = weight.zeros and weights.packed_factors(b, weight.zeros)
    groups = Groups(size, weight.values.sizes != weight.sizes, scales.dtype, zeros.dtype if zeros else None)
    tile = replace(tile, operand=operand, groups=groups)
    source, result = source_for(b, x, weight, tile)
    epilogue = with_bias(b, result, bias, output.sizes)
    return b.add(GroupedProduct(output, epilogue, source, panels, tile, groups, scales, zeros))


@lowers("inner")
def inner(b: Builder, x: View, matrix: View) -> View:
    return linear(b, x, matrix, None)


@lowers("addmm baddbmm")
def add_to_product(b: Builder, addend: View, left: View, right: View, beta: Any, alpha: Any) -> View:
    if beta == alpha == 1 and right.rank == 2:
        return linear(b, left, right.move(0, 1), addend)
    b.require_floats(addend)
    are_numbers = isinstance(beta, int | float) and isinstance(alpha, int | float)
    b.require(b.dtype == torch.float32 and are_numbers and alpha != 0, "it scales its terms")
    scaled = apply("mul", matmul(b, left, right), alpha)
    b.broadcast(addend, b.sizes)
    # Torch does not read an addend that counts for nothing, so its NaNs do not show.
    return b.compute(apply("fma", addend, beta, scaled) if beta else scaled, b.sizes, b.dtype)


@lowers("matmul mm bmm")
def matmul(b: Builder, left: View, right: View) -> View:
    b.require(min(left.rank, right.rank) >= 2, "an operand is a vector")
    if right.rank == 2:
        return linear(b, left, right.move(0, 1), None)
    b.require_floats(left, right)
    b.require_equal(left.sizes[-1], right.sizes[-2])
    batch = b.sizes[:-2]
    panels, tile = panels_of(b, right.move(-1, -2), right.rank - 2)
    source = b.broadcast(b.as_rows(left), (*batch, *left.sizes[-2:]))
    output = b.temporary((*batch, left.sizes[-2], right.sizes[-1]), b.dtype)
    return add_product(b, output, Computed(), source, b.broadcast(panels, (*batch, *panels.sizes[-3:])), tile)
