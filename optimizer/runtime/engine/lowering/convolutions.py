"""Convolutions of one to three dimensions, in channels-last: direct, depthwise, by Winograd, and transposed."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from frostfold.runtime.engine.kernels.depthwise import Depthwise
from frostfold.runtime.engine.kernels.reductions import Reduce
from frostfold.runtime.engine.kernels.tile import CACHE_LINE, ROWS, Tile, steps_per_word
from frostfold.runtime.engine.kernels.winograd import FILTER_TRANSFORMS, Winograd
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import Builder, lowers, per_dimension
from frostfold.runtime.engine.lowering.encoded import Encoded
from frostfold.runtime.engine.lowering.products import (
    add_product,
    operand_dtype,
    panels_for,
    panels_of,
    source_for,
    with_bias,
)
from frostfold.runtime.engine.plan.expressions import Computed, Expression, apply, with_views
from frostfold.runtime.engine.plan.sizes import Size, evaluate, greatest, is_static, round_up
from frostfold.runtime.engine.plan.views import View

Margins = list[tuple[Size, Size]]

# With fewer outputs in a group, most lanes of the tile would be idle.
_FEWEST_IN_A_GROUP = 4
# The costs that choose between Winograd and a direct conv, in multiplications: of reading one weight from memory, and
# of transforming one channel at one point of a patch.
_WEIGHT_COST, _TRANSFORM_COST = 14, 24
# A block of Winograd patches and their sums should fit in this many floats.
_BLOCK_FLOATS, _FEWEST_TILES = 64 * 1024, 2
# The workspace has room for a whole block for each of this many threads.
_MOST_BLOCKS = 8


def _padded_image(b: Builder, x: View, margins: Margins, dtype: torch.dtype = torch.float32) -> View:
    """[batch, channel, space] as [batch, space, channel], with dense channels."""
    if all(margin == (0, 0) for margin in margins):
        return b.as_rows(x.move(1, -1), dtype)
    return b.pad(x, [(0, 0), (0, 0), *margins], 0.0, dtype, [0, *range(2, x.rank), 1]).move(1, -1)


def windows(
    image: View, counts: Sequence[Size], kernel: Sequence[Size], stride: Sequence[Size], dilation: Sequence[int]
) -> View:
    """[batch, space, channel] as [batch, windows, taps, channel]."""
    steps = image.strides[1:-1]
    between = [step * factor for step, factor in zip(steps, stride, strict=True)]
    within = [step * factor for step, factor in zip(steps, dilation, strict=True)]
    return image.restrided(
        (image.sizes[0], *counts, *kernel, image.sizes[-1]), (image.strides[0], *between, *within, image.strides[-1])
    )


@lowers("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    b: Builder, x: View, given: View | Encoded, bias: View | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> View:
    weight = Encoded.of(given)
    _require_shapes(b, x, weight, bias, groups)
    b.require_equal(x.sizes[1], weight.sizes[1] * groups)
    kernel, count = weight.sizes[2:], x.rank - 2
    stride, dilation = per_dimension(stride, count), per_dimension(dilation, count)
    reaches = [step * (extent - 1) for step, extent in zip(dilation, kernel, strict=True)]
    margins: Margins
    if padding == "same":
        margins = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        margins = [(amount, amount) for amount in per_dimension(0 if padding == "valid" else padding, count)]
    b.require(min(*stride, *dilation) > 0, "its geometry is invalid")
    if any(margin != (0, 0) for margin in margins):
        _require_moderate(b, weight.values)
    counts = [
        (sum(margin) + size - reach - 1) // step + 1
        for margin, size, reach, step in zip(margins, x.sizes[2:], reaches, stride, strict=True)
    ]
    b.require_sizes((x.sizes[0], weight.sizes[0], *counts), b.sizes)
    output = b.temporary((b.sizes[0], *b.sizes[2:], b.sizes[1]), b.dtype)

    is_plain_3x3 = (kernel, stride, dilation) == ((3, 3), [1, 1], [1, 1])
    unrounded = with_bias(b, weight.scaled(b, Computed()), bias, output.sizes)
    if groups > 1 and weight.sizes[:2] == (groups, 1) and count < 3:
        _depthwise(b, _padded_image(b, x, margins), weight.values, unrounded, output, stride, dilation)
    elif is_plain_3x3 and (side := _winograd_side(b, weight.unrotated(b), output, groups, operand_dtype(b, weight))):
        _winograd(b, x, weight.unrotated(b), unrounded, output, margins, side)
    else:
        _by_windows(b, x, weight, bias, output, margins, stride, dilation, groups)
    return output.move(-1, 1)


def _require_shapes(b: Builder, x: View, weight: View | Encoded, bias: View | None, groups: int) -> None:
    b.require_floats(x, weight, bias)
    b.require(x.rank == len(weight.sizes) == len(b.sizes) > 2, "its input has no batch")
    b.require(is_static(groups, *weight.sizes), "its weight's size is dynamic")
    b.require(groups > 0 and weight.sizes[0] % groups == 0, "its geometry is invalid")


def _require_moderate(b: Builder, weight: View) -> None:
    """Some of torch's kernels skip the padding where we multiply zeros, and Winograd's transforms could overflow."""
    if weights.is_weight(weight):
        b.shared.require(weight.buffer.weight, weights.is_moderate)


def _by_windows(
    b: Builder,
    x: View,
    weight: Encoded,
    bias: View | None,
    output: View,
    margins: Margins,
    stride: list[int],
    dilation: list[int],
    groups: int,
) -> None:
    """A direct conv, in the narrowest numbers that its weight and this processor allow."""
    kernel, operand = weight.sizes[2:], operand_dtype(b, weight)
    if math.prod(kernel) == 1 and all(margin == (0, 0) for margin in margins):  # only these pixels are read
        for axis, (size, step) in enumerate(zip(output.sizes[1:-1], stride, strict=True), 2):
            x = x.narrow(axis, 0, size, step)
        stride = [1] * len(kernel)
    elif math.prod(kernel) == 1:
        operand = torch.float32  # the scales of the pixels would not line up with the result
    values = weight.unrotated(b) if operand.is_floating_point else weight.values
    filters = values.unflatten(0, groups, weight.sizes[0] // groups)
    panels, tile = panels_for(b, filters.move(2, -1), 1, operand, math.prod(output.sizes[:-1]))
    image = _padded_image(b, x, margins, operand if operand.is_floating_point else x.dtype)
    image, result = source_for(b, image, weight, tile)
    source = windows(image, output.sizes[1:-1], kernel, stride, dilation)
    _direct(b, source, panels, tile, with_bias(b, result, bias, output.sizes), output)


def _direct(b: Builder, source: View, panels: View, tile: Tile, epilogue: Expression, output: View) -> None:
    """The panels are those of [group, output channel, taps, input channel]."""
    groups = panels.sizes[0]
    b.require(groups == 1 or output.sizes[-1] // groups >= _FEWEST_IN_A_GROUP, "its groups are too small")

    def by_group(view: View) -> View:
        return view.unflatten(-1, groups, view.sizes[-1] // groups).move(-2, 0)

    add_product(b, by_group(output), with_views(epilogue, by_group), by_group(source), panels, tile)


def _depthwise(
    b: Builder, image: View, weight: View, epilogue: Expression, output: View, stride: list[int], dilation: list[int]
) -> None:
    filters = weights.rearranged(b, weight.select(1, 0).move(0, -1), torch.float32)
    if filters.rank == 2:  # a 1d conv is a 2d conv of height one
        image, output, filters = image.insert(1), output.insert(1), filters.insert(0)
        epilogue = with_views(epilogue, lambda view: view.insert(1))
        stride, dilation = [1, *stride], [1, *dilation]
    geometry = (stride[0], stride[1]), (dilation[0], dilation[1])
    b.add(Depthwise(output, epilogue, image, filters, *geometry))


def _winograd_side(b: Builder, weight: View, output: View, groups: int, operand: torch.dtype) -> int | None:
    """The side of the output tile that costs least, or None if a direct conv in `operand` does."""
    if not weights.is_weight(weight):
        return None
    batch, height, width, outputs = map(evaluate, output.sizes)
    inputs, panel_width = weight.sizes[1], weights.panel_vectors(b.machine, outputs) * b.machine.lanes
    if groups > 1 and outputs // groups % panel_width:  # a panel would straddle two groups
        return None

    def cost(side: int | None) -> float:
        points = (side + 2) ** 2 if side else 9
        patches = batch * math.ceil(height / (side or 1)) * math.ceil(width / (side or 1))
        transforms = _TRANSFORM_COST * patches * (inputs * groups + outputs) if side else 0
        products = inputs * outputs * math.hypot(patches, _WEIGHT_COST) / (1 if side else steps_per_word(operand))
        return float(points * (products + transforms))

    best = min((None, 2, 4), key=cost)
    return None if best is None or _ignores_taps(weights.values_of(b, weight)) else best


def _ignores_taps(filters: Tensor) -> bool:
    """As a masked conv does. Winograd would let the rounding of the hidden pixels through."""
    is_used = filters.flatten(2).any(1)
    return bool((is_used.any(1) & ~is_used.all(1)).any())


def _winograd(
    b: Builder, x: View, weight: View, epilogue: Expression, output: View, margins: Margins, side: int
) -> None:
    whole_patches = [
        (before, after + round_up(size, side) - size)
        for (before, after), size in zip(margins, output.sizes[1:3], strict=True)
    ]
    image = _padded_image(b, x, whole_patches)
    magnitudes = b.temporary(image.sizes[:3], torch.float32)
    b.add(Reduce(magnitudes, Computed(), (("sum", apply("abs", image)),), 3))

    direct, tile = weights.packed(b, weight.move(1, -1), dtype=torch.float32)
    points, (panel_count, _, width), inputs = (side + 2) ** 2, direct.sizes, image.sizes[3]

    def fill(panels: Tensor, filters: Tensor) -> None:
        transform = torch.tensor(FILTER_TRANSFORMS[side], dtype=torch.float64, device="cpu")
        transformed = torch.kron(transform, transform) @ filters.reshape(-1, 9).T.double()
        weights.fill_panels(panels, transformed.view(points, *filters.shape[:2]))

    key = ("winograd", weight, side)
    if key not in b.shared.constants:
        sizes = (points, panel_count, weight.sizes[1], width)
        b.shared.constants[key] = weights.derived(b, weight, sizes, torch.float32, fill, None)
    panels = b.shared.constants[key]
    _require_moderate(b, weight)

    # Each block reads all weights, so large weights call for large blocks.
    fitting = max(_BLOCK_FLOATS, 2 * weight.count) // (points * (inputs + panel_count * width))
    block = max(fitting // ROWS, _FEWEST_TILES) * ROWS
    slots = block * _MOST_BLOCKS
    if is_static(*output.sizes):
        slots = min(slots, output.sizes[0] * math.prod(math.ceil(size / side) for size in output.sizes[1:3]))
    # The spare line keeps the rows of a tile, and the points of a patch, out of each other's sets in the cache.
    spare = CACHE_LINE // 4
    patches = b.temporary((slots, points * inputs + spare), torch.float32).unflatten(1, points, inputs)
    sums = b.temporary((points, panel_count * (slots * width + spare) + spare), torch.float32)
    sums = sums.unflatten(1, panel_count, slots * width + spare).unflatten(2, slots, width)
    b.add(Winograd(output, epilogue, image, magnitudes, panels, direct, patches, sums, tile, block))


@lowers("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> View:
    """The outputs at each offset within a stride come from a plain conv, with some of the taps in reverse."""
    stride, padding, extra, groups, dilation = geometry
    _require_shapes(b, x, weight, bias, groups)
    b.require_equal(x.sizes[1], weight.sizes[0])
    kernel, count = weight.sizes[2:], weight.rank - 2
    stride, padding, extra = (per_dimension(given, count) for given in (stride, padding, extra))
    b.require(per_dimension(dilation, count) == [1] * count, "it is dilated")
    b.require(all(0 < step <= extent for step, extent in zip(stride, kernel, strict=True)), "its stride leaves gaps")
    b.require(weights.is_weight(weight) and min(padding) >= 0, "its weight is not constant")
    _require_moderate(b, weight)
    counts = [
        (size - 1) * step + extent - 2 * crop + more
        for size, step, extent, crop, more in zip(x.sizes[2:], stride, kernel, padding, extra, strict=True)
    ]
    b.require_sizes((x.sizes[0], weight.sizes[1] * groups, *counts), b.sizes)
    margins: Margins = []
    for size, total, step, extent, crop in zip(x.sizes[2:], counts, stride, kernel, padding, strict=True):
        b.require_at_most(step, total)
        margins.append(((extent - 1) // step, greatest((total - 1 + crop) // step + 1 - size, 0)))
    image = _padded_image(b, x, margins)
    output = b.temporary((b.sizes[0], *counts, b.sizes[1]), b.dtype)

    for phase in product(*map(range, stride)):
        source, target = image, output
        filters = weight.unflatten(0, groups, weight.sizes[0] // groups).move(2, 1)
        for axis, (offset, step) in enumerate(zip(phase, stride, strict=True)):
            first_input, first_tap = divmod(offset + padding[axis], step)
            taps = (kernel[axis] - first_tap + step - 1) // step
            filters = filters.narrow(3 + axis, first_tap + (taps - 1) * step, taps, -step)
            target = target.narrow(1 + axis, offset, (counts[axis] - offset + step - 1) // step, step)
            source = source.narrow(1 + axis, margins[axis][0] + first_input - (taps - 1), 1)
        ones = [1] * count
        source = windows(source, target.sizes[1:-1], filters.sizes[3:], ones, ones)
        epilogue = with_bias(b, Computed(), bias, target.sizes)
        _direct(b, source, *panels_of(b, filters.move(2, -1), 1), epilogue, target)
    return output.move(-1, 1)


@lowers("convolution")
def convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> View:
    stride, padding, dilation, is_transposed, extra, groups = geometry
    if is_transposed:
        return conv_transpose(b, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(b, x, weight, bias, stride, padding, dilation, groups)
