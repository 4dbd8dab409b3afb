"""3x3 convolutions by Winograd's F(2x2) and F(4x4), which take 2.25 and 4 times fewer multiplications.

The transforms mix all pixels of a patch. That would spread a NaN, and bury a small result under the rounding of a huge
neighbour. So a patch whose magnitudes are too uneven is computed directly.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.product import finish_row
from frostfold.runtime.engine.kernels.tile import ROWS, multiply, prefetch_stride, rows_of_tile
from frostfold.runtime.engine.native.language import (
    INT,
    INT8,
    Lanes,
    Operand,
    Pointer,
    Value,
    ceil_div,
    constant,
    fma,
    larger,
    loop,
    machine,
    on_stack,
    select,
    smaller,
    unravel,
    vectors,
    when,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View

#: By the side of the output tile: the matrix G, for which G w G^T is the transformed filter.
FILTER_TRANSFORMS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
# No pixel of a patch may be larger than this many times the largest in any one output's window.
_MOST_UNEVEN = 64.0
# With fewer patches for each thread, reading all weights in each would cost more than sharing the patches does.
_FEWEST_ALONE = 18
# Below this, and with moderate weights, the transforms cannot overflow.
_LARGEST = 1e22


def _to_domain(d: Sequence[Value]) -> list[Value]:
    """B^T d, for the points 0, 1, -1, (2, -2,) and infinity."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = fma(d[2], -4.0, d[4]), fma(d[1], -4.0, d[3])
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0], 4.0, fma(d[2], -5.0, d[4])), fma(d[1], 4.0, fma(d[3], -5.0, d[5]))
    return [first, even + odd, even - odd, fma(far, 2.0, near), fma(far, -2.0, near), last]


def _from_domain(m: Sequence[Value]) -> list[Value]:
    """A^T m"""
    total, difference = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + total, difference - m[3]]
    far_total, far_difference = m[3] + m[4], m[3] - m[4]
    return [
        m[0] + total + far_total,
        fma(far_difference, 2.0, difference),
        fma(far_total, 4.0, total),
        fma(far_difference, 8.0, difference) + m[5],
    ]


@dataclass(frozen=True)
class Winograd(Kernel):
    """Images are [batch, height, width, channel], and `source` is padded to whole patches.

    A block of patches goes through all three stages while it is in cache. With enough patches, each thread has blocks
    of its own. Otherwise the threads share each block, and each reads only a part of the weights.
    """

    source: View
    #: [batch, height, width]: the sum of magnitudes at each pixel of the source.
    magnitudes: View
    #: [point, panel, channel, column], and the same for the filter as it is: [panel, tap and channel, column].
    panels: View
    direct_panels: View
    #: The workspace, with a slot for each patch: [patch, point, channel] and [point, panel, patch, column].
    inputs: View
    sums: View
    tile: Any
    #: The most patches that one thread keeps in cache.
    block: int
    label = "winograd"

    @property
    def flops(self) -> Size:
        return 2 * math.prod(self._grid) * self.panels.sizes[0] * self.panels.sizes[2] * self.output.sizes[3]

    @property
    def weight_bytes(self) -> Size:
        return self.panels.bytes_reached

    @property
    def activations(self) -> list[View]:
        return [self.source, *self.epilogue_views]

    @property
    def _span(self) -> int:
        """The side of a patch of input."""
        return math.isqrt(self.panels.sizes[0])

    @property
    def _side(self) -> int:
        return self._span - 2

    @property
    def _grid(self) -> list[Size]:
        batch, height, width, _ = self.output.sizes
        return [batch, ceil_div(height, self._side), ceil_div(width, self._side)]

    def _first_channel(self, panel: Operand) -> Operand:
        """Of the group that this panel belongs to."""
        _, panels, channels, _ = self.panels.sizes
        groups = self.source.sizes[3] // channels
        return 0 if groups == 1 else panel // (panels // groups) * channels

    def _corner(self, patch: Operand) -> tuple[Operand, Operand, Operand]:
        image, y, x = unravel(patch, self._grid)
        return image, y * self._side, x * self._side

    def emit(self, team: Team) -> None:
        patches, slots = math.prod(self._grid), self.inputs.sizes[0]
        is_alone = team.threads * _FEWEST_ALONE <= patches
        crew = Team(team.context, select(is_alone, 0, team.thread), select(is_alone, 1, team.threads))
        own_first, own_end = team.share(slots)
        first_slot, end_slot = select(is_alone, own_first, 0), select(is_alone, own_end, slots)
        start, end = first_slot * patches // slots, end_slot * patches // slots
        most = larger(smaller(end_slot - first_slot, self.block * crew.threads), 1)
        block = ceil_div(end - start, larger(ceil_div(end - start, most), 1))
        for first in loop(start, end, block):
            count = smaller(end - first, block)
            for patch in loop(*crew.share(count)):
                self._emit_input(first_slot + patch, self._corner(first + patch))
            crew.barrier()
            self._emit_products(crew, first_slot, count)
            crew.barrier()
            for patch in loop(*crew.share(count)):
                corner = self._corner(first + patch)
                is_even = self._is_even(corner)
                for panel in loop(0, self.panels.sizes[1]):
                    self._emit_output(team, first_slot + patch, corner, panel, is_even)

    def _emit_input(self, patch: Operand, corner: tuple[Operand, ...]) -> None:
        image, top, left = corner
        span, whole = self._span, Lanes(machine().lanes)
        halfway = on_stack(span * span * whole.count)
        for channel, lanes in vectors(self.source.sizes[3], whole.count):
            for y in loop(0, span):
                row = [self.source.at(image, top + y, left + x, channel).load(lanes) for x in range(span)]
                for x, value in enumerate(_to_domain(row)):
                    (halfway + (x * span + y) * whole.count).store(value, whole)
            for x in loop(0, span):
                column = [(halfway + (x * span + y) * whole.count).load(whole) for y in range(span)]
                for y, value in enumerate(_to_domain(column)):
                    self.inputs.at(patch, y * span + x, channel).store(value, lanes)

    def _emit_products(self, team: Team, first_slot: Operand, count: Operand) -> None:
        points, panels, channels, width = self.panels.sizes
        offsets, tiles = on_stack(ROWS, INT), ceil_div(count, ROWS)
        for row in range(ROWS):
            offsets[row] = row * self.inputs.strides[0]
        for unit in loop(*team.share(points * panels)):
            point, panel = unravel(unit, (points, panels))
            weights = self.panels.at(point, panel)
            following = (weights + channels * width).to(INT8)
            for tile in loop(0, tiles):
                first, rows = rows_of_tile(tile, count)
                multiply(
                    self.tile,
                    self.sums.at(point, panel, first_slot + first),
                    rows=rows,
                    source=self.inputs.at(first_slot + first, point, self._first_channel(panel)),
                    offsets=offsets,
                    steps=channels,
                    panel=weights,
                    panel_stride=width,
                    ahead=following + tile * (channels * width * 4) // tiles,
                    ahead_stride=prefetch_stride(width * 4, tiles),
                )

    def _is_even(self, corner: tuple[Operand, ...]) -> Operand:
        """False too if the patch holds a NaN or an infinity."""
        image, top, left = corner
        _, height, width, _ = self.output.sizes
        span = range(self._span)
        pixels = [[self.magnitudes.at(image, top + y, left + x)[0] for x in span] for y in span]
        triples = [[reduce(larger, row[x : x + 3]) for x in range(self._side)] for row in pixels]
        weakest, strongest = constant(math.inf), constant(0.0)
        for y, x in product(range(self._side), repeat=2):
            window = reduce(larger, (row[x] for row in triples[y : y + 3]))
            is_stored = (top + y < height) & (left + x < width)
            weakest, strongest = smaller(weakest, select(is_stored, window, math.inf)), larger(strongest, window)
        total = reduce(operator.add, (reduce(operator.add, row) for row in pixels))
        return (strongest <= weakest * _MOST_UNEVEN) & (total < _LARGEST)

    def _emit_output(
        self, team: Team, patch: Operand, corner: tuple[Operand, ...], panel: Operand, is_even: Value
    ) -> None:
        image, top, left = corner
        side, width = self._side, self.panels.sizes[3]
        results = on_stack(side * side * width)
        with when(is_even):
            self._transform_back(patch, panel, results)
        with when(~is_even):
            self._convolve_directly(corner, panel, results)
        for y in loop(0, smaller(self.output.sizes[1] - top, side)):
            for x in loop(0, smaller(self.output.sizes[2] - left, side)):
                sums = results + (y * side + x) * width
                finish_row(self, team, [image, top + y, left + x], panel * width, sums, width)

    def _transform_back(self, patch: Operand, panel: Operand, results: Pointer) -> None:
        span, side, width, lanes = self._span, self._side, self.panels.sizes[3], Lanes(machine().lanes)
        for column in loop(0, width, lanes.count):
            rows = [
                _from_domain([self.sums.at(y * span + x, panel, patch, column).load(lanes) for x in range(span)])
                for y in range(span)
            ]
            for x in range(side):
                for y, value in enumerate(_from_domain([row[x] for row in rows])):
                    (results + (y * side + x) * width + column).store(value, lanes)

    def _convolve_directly(self, corner: tuple[Operand, ...], panel: Operand, results: Pointer) -> None:
        image, top, left = corner
        side, (_, _, channels, width) = self._side, self.panels.sizes
        offsets = on_stack(ROWS, INT)
        for x in range(side):
            offsets[x] = x * self.source.strides[2]
        for y in loop(0, side):
            for tap_y in loop(0, 3):
                multiply(
                    self.tile,
                    results + y * side * width,
                    rows=side,
                    source=self.source.at(image, top + y + tap_y, left, self._first_channel(panel)),
                    offsets=offsets,
                    steps=channels,
                    runs=3,
                    run_stride=self.source.strides[2],
                    panel=self.direct_panels.at(panel, tap_y * 3 * channels),
                    panel_stride=width,
                    accumulates=tap_y,
                )
