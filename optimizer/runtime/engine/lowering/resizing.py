"""Nearest and linear resizing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frostfold.runtime.engine.lowering.builder import MISFIT, Builder, lowers
from frostfold.runtime.engine.lowering.movement import take
from frostfold.runtime.engine.plan.expressions import apply
from frostfold.runtime.engine.plan.sizes import Size, evaluate, is_static
from frostfold.runtime.engine.plan.views import View


def _targets(b: Builder, x: View, sizes: Sequence[Size] | None, factors: Sequence[float] | None) -> list[Size]:
    b.require_floats(x)
    b.require(len(sizes or factors or ()) == x.rank - 2, MISFIT)
    if sizes:
        return list(sizes)
    pairs = list(zip(x.sizes[2:], factors or (), strict=True))
    b.require(all(is_static(size) or factor == int(factor) for size, factor in pairs), "it scales a dynamic size")
    return [math.floor(size * factor) if is_static(size) else size * int(factor) for size, factor in pairs]


@lowers("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def nearest(b: Builder, x: View, sizes: Sequence[Size] | None, factors: Sequence[float] | None) -> View:
    """By whole factors. Torch's kernels round other factors in ways that depend on the layout."""
    targets = _targets(b, x, sizes, factors)
    b.require(all(factor == int(factor) for factor in factors or ()), "its factor is not whole")
    result = spread = b.temporary((*x.sizes[:2], *targets), x.dtype, x.memory_order)
    for dim in reversed(range(2, x.rank)):
        size = x.sizes[dim]
        factor = evaluate(targets[dim - 2]) // evaluate(size)
        b.require(0 < factor <= 16, "its factor is not a small whole one")
        b.require_equal(targets[dim - 2], size * factor)
        x, spread = x.insert(dim + 1, factor), spread.unflatten(dim, size, factor)
    b.store(spread, x)
    return result


def _source_positions(size: int, target: int, factor: float | None, align_corners: bool) -> Tensor:
    """In fp32, as torch computes them."""
    positions = torch.arange(target, dtype=torch.float32, device="cpu")
    if align_corners:
        return positions * ((size - 1) / (target - 1) if target > 1 else 0.0)
    return ((positions + 0.5) * (1 / factor if factor else size / target) - 0.5).clamp(min=0)


@lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def linear(
    b: Builder, x: View, sizes: Sequence[Size] | None, align_corners: bool, factors: Sequence[float] | None
) -> View:
    """One dimension at a time."""
    targets, order = _targets(b, x, sizes, factors), x.memory_order
    b.require(is_static(*targets, *x.sizes[2:]), "its sizes are dynamic")
    for dim in reversed(range(2, x.rank)):
        size, target, factor = x.sizes[dim], targets[dim - 2], factors[dim - 2] if factors else None
        b.require(size != target or factor in (None, 1), "its factor changes no size")
        positions = _source_positions(size, target, factor, align_corners)
        below = positions.long().clamp(max=size - 1)
        above = below if size == target else (below + 1).clamp(max=size - 1)
        share = (positions - below).clamp(0, 1).view(-1, *[1] * (x.rank - 1 - dim))
        low, high = (take(x, dim, b.table(index)) for index in (below, above))
        blend = apply("add", apply("mul", low, b.table(1 - share)), apply("mul", high, b.table(share)))
        x = b.store(b.temporary(low.first_row.sizes, b.dtype if dim == 2 else torch.float32, order), blend)
    return x
