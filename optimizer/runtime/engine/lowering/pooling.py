"""Pooling, as a reduction over a view of an image's windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from frostfold.runtime.engine.lowering.builder import Builder, lowers, per_dimension
from frostfold.runtime.engine.lowering.convolutions import windows
from frostfold.runtime.engine.lowering.norms import divided, reduce
from frostfold.runtime.engine.plan.expressions import Computed, Expression, apply
from frostfold.runtime.engine.plan.sizes import Size, greatest, is_static
from frostfold.runtime.engine.plan.views import View


def _dimensions(b: Builder, x: View) -> int:
    """Of space, by the op's name."""
    count = next(count for count in (1, 2, 3) if f"pool{count}d" in str(b.node.target))
    b.require_floats(x)
    b.require(x.rank == count + 2, "its input has no batch")
    return count


def _pool(b: Builder, taps: View, name: str, result: Expression) -> View:
    """`taps` is [batch, windows, taps, channel]. The views of `result` broadcast to [batch, windows, ones, channel]."""
    count = (taps.rank - 2) // 2
    pooled = reduce(b, taps, range(count + 1, 2 * count + 1), [(name, taps)], result, b.dtype, spans=False)
    for _ in range(count):
        pooled = pooled.select(-2, 0)
    return pooled.move(-1, 1)


def _sliding(b: Builder, x: View, kernel: list[int], geometry: Sequence[list[int]], ceil: bool, fill: float) -> View:
    stride, padding, dilation = geometry
    extents, margins, counts = [], [], []
    for size, extent, step, margin, gap in zip(x.sizes[2:], kernel, stride, padding, dilation, strict=True):
        b.require(min(extent, step, gap) > 0 and 0 <= 2 * margin <= extent, "its geometry is invalid")
        reach = gap * (extent - 1) + 1
        count = (size + 2 * margin - reach + (step - 1 if ceil else 0)) // step + 1
        if ceil:  # the last window must start inside the image
            b.require(is_static(size), "it rounds a dynamic size up")
            count = min(count, (size + margin - 1) // step + 1)
            if count == 1:  # a lone window may be far larger than the image
                extent = min(extent, (size + margin - 1) // gap + 1)
                reach = gap * (extent - 1) + 1
        extents.append(extent)
        counts.append(count)
        margins.append((margin, greatest((count - 1) * step + reach - size - margin, 0) if ceil else margin))
    b.require_sizes(counts, b.sizes[2:])
    if any(margin != (0, 0) for margin in margins):
        x = b.pad(x, [(0, 0), (0, 0), *margins], fill, x.dtype, x.memory_order)
    return windows(x.move(1, -1), b.sizes[2:], extents, stride, dilation)


@lowers("max_pool1d max_pool2d max_pool3d")
def max_pool(b: Builder, x: View, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> View:
    count = _dimensions(b, x)
    geometry = [per_dimension(given, count) for given in (stride or kernel, padding, dilation)]
    return _pool(b, _sliding(b, x, per_dimension(kernel, count), geometry, ceil, -math.inf), "max", Computed())


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool_with_indices(b: Builder, *arguments: Any) -> list[View | None]:
    return [max_pool(b, *arguments), None]


@lowers("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(b: Builder, x: View, kernel: Any, stride: Any, padding: Any, *options: Any) -> View:
    ceil, counts_padding = options[:2]
    divisor = options[2] if len(options) > 2 else None
    count = _dimensions(b, x)
    kernel, stride, padding = (per_dimension(given, count) for given in (kernel, stride or kernel, padding))
    taps = _sliding(b, x, kernel, (stride, padding, [1] * count), ceil, 0.0)
    has_short_windows = ceil or (any(padding) and not counts_padding)
    if divisor or not has_short_windows:
        return _pool(b, taps, "sum", divided(Computed(), divisor or math.prod(kernel)))
    b.require(is_static(*x.sizes[2:]), "its divisors depend on a dynamic size")
    divisors = torch.ones((), dtype=torch.float32, device="cpu")
    for size, extent, step, margin, total in zip(x.sizes[2:], kernel, stride, padding, b.sizes[2:], strict=True):
        starts = torch.arange(total, device="cpu") * step - margin
        low, high = (-margin, size + margin) if counts_padding else (0, size)
        divisors = divisors.unsqueeze(-1) * ((starts + extent).clamp(max=high) - starts.clamp(min=low))
    return _pool(b, taps, "sum", apply("div", Computed(), b.table(divisors.view(*divisors.shape, *[1] * count, 1))))


@lowers("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(b: Builder, x: View, wanted: Any) -> View:
    counts = per_dimension(wanted, _dimensions(b, x))
    kernel: list[Size] = [size // count for size, count in zip(x.sizes[2:], counts, strict=True)]
    is_even = all(size % count == 0 for size, count in zip(x.sizes[2:], counts, strict=True))
    b.require(is_even, "its windows differ in size")
    taps = windows(x.move(1, -1), counts, kernel, kernel, [1] * len(counts))
    return _pool(b, taps, "sum", divided(Computed(), math.prod(kernel)))
