"""Linear layers and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from frostfold.runtime.engine.kernels.product import Product
from frostfold.runtime.engine.kernels.short_product import ShortProduct
from frostfold.runtime.engine.kernels.tile import Tile, most_vectors
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import Builder, lowers
from frostfold.runtime.engine.plan.expressions import Computed, Expression, apply
from frostfold.runtime.engine.plan.sizes import Size, evaluate, is_static, round_up
from frostfold.runtime.engine.plan.views import View

_LONGEST_SHORT_SUM, _FEWEST_SHORT_ROWS = 160, 48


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


def add_product(b: Builder, output: View, epilogue: Expression, source: View, panels: View, tile: Tile) -> View:
    product = Product(output, epilogue, source, panels, tile)
    steps, rows = source.sizes[output.rank - 1 :], math.prod(output.sizes[panels.rank - 3 : -1])
    is_short = is_static(*steps, output.sizes[-1]) and math.prod(steps) <= _LONGEST_SHORT_SUM
    if is_short and product.is_resident and evaluate(rows) >= _FEWEST_SHORT_ROWS:
        return b.add(ShortProduct(output, epilogue, source, panels))
    return b.add(product)


def with_bias(b: Builder, bias: View | None, sizes: Sequence[Size]) -> Expression:
    return Computed() if bias is None else apply("add", Computed(), b.broadcast(bias, sizes))


@lowers("linear")
def linear(b: Builder, x: View, weight: View, bias: View | None) -> View:
    b.require_floats(x, weight, bias)
    b.require(weight.rank == 2 and x.rank > 0, "its weight is no matrix")
    b.require_equal(x.sizes[-1], weight.sizes[1])
    output = b.temporary((*x.sizes[:-1], weight.sizes[0]), b.dtype)
    return add_product(b, output, with_bias(b, bias, output.sizes), b.as_rows(x), *panels_of(b, weight, 0))


@lowers("addmm")
def addmm(b: Builder, bias: View, x: View, matrix: View, beta: Any, alpha: Any) -> View:
    b.require(beta == 1 and alpha == 1, "it scales its terms")
    return linear(b, x, matrix.move(0, 1), bias)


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
