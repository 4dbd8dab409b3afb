"""Ops that pick elements by an index for each, and those that cut an image into patches and join them again."""

import math
from collections.abc import Sequence
from typing import Any

from frostfold.runtime.engine.lowering.builder import MISFIT, Builder, lowers, per_dimension
from frostfold.runtime.engine.lowering.convolutions import windows
from frostfold.runtime.engine.lowering.movement import INDEX_DTYPES
from frostfold.runtime.engine.plan.expressions import Lookup
from frostfold.runtime.engine.plan.views import View


@lowers("gather")
def gather(b: Builder, x: View, dim: int, index: View, *_: Any) -> View:
    b.require_floats(x)
    b.require(index.rank == x.rank > 0 and index.dtype in INDEX_DTYPES, MISFIT)
    dim = b.dimension(dim, x.rank)
    for other in (other for other in range(x.rank) if other != dim):
        b.require_at_most(index.sizes[other], x.sizes[other])
    first = x.restrided(index.sizes, [0 if axis == dim else stride for axis, stride in enumerate(x.strides)])
    return b.store(b.temporary(index.sizes, x.dtype), Lookup(first, index, x.sizes[dim], x.strides[dim]))


def _unpadded(b: Builder, *geometry: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    kernel, dilation, padding, stride = (per_dimension(given, 2) for given in geometry)
    b.require(padding == [0, 0] and min(*kernel, *dilation, *stride) > 0, "it pads")
    return kernel, dilation, stride


@lowers("im2col")
def cut_into_patches(b: Builder, x: View, *geometry: Sequence[int]) -> View:
    b.require_floats(x)
    b.require(x.rank == 4, "it is not a batch of images")
    kernel, dilation, stride = _unpadded(b, *geometry)
    counts = [
        (size - gap * (extent - 1) - 1) // step + 1
        for size, extent, gap, step in zip(x.sizes[2:], kernel, dilation, stride, strict=True)
    ]
    patches = b.temporary((x.sizes[0], math.prod(counts), x.sizes[1] * math.prod(kernel)), x.dtype)
    b.store(_by_tap(patches, counts, kernel), windows(x.move(1, -1), counts, kernel, stride, dilation))
    return patches.move(1, 2)


@lowers("col2im")
def join_patches(b: Builder, x: View, sizes: Sequence[int], *geometry: Sequence[int]) -> View:
    b.require_floats(x)
    b.require(x.rank == 3 and len(sizes) == 2, "it is not a batch of images")
    kernel, dilation, stride = _unpadded(b, *geometry)
    b.require(stride == kernel and dilation == [1, 1], "its patches overlap or leave gaps")
    counts, channels = [size // extent for size, extent in zip(sizes, kernel, strict=True)], b.sizes[1]
    b.require_sizes(sizes, [count * extent for count, extent in zip(counts, kernel, strict=True)])
    b.require_sizes(x.sizes[1:], (channels * math.prod(kernel), math.prod(counts)))
    image = b.temporary((x.sizes[0], *sizes, channels), x.dtype)
    b.store(windows(image, counts, kernel, stride, dilation), _by_tap(x.move(1, 2), counts, kernel))
    return image.move(-1, 1)


def _by_tap(patches: View, counts: Sequence[int], kernel: Sequence[int]) -> View:
    """[batch, patch, channel and tap] as [batch, patch's place, tap's place, channel]."""
    taps = math.prod(kernel)
    by_channel = patches.unflatten(2, patches.sizes[2] // taps, taps).unflatten(3, *kernel)
    return by_channel.move(2, -1).unflatten(1, *counts)
