"""Convolutions in which each channel has a filter of its own."""

from dataclasses import dataclass
from functools import cache

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.native.language import (
    Lanes,
    Operand,
    Value,
    Variable,
    blocks,
    constant,
    fma,
    loop,
    machine,
    unravel,
    vectors,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View

_WIDEST_UNROLLED = 9


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Images are [batch, height, width, channel], and `source` is already padded. `filters` is [y, x, channel]."""

    source: View
    filters: View
    stride: tuple[int, int]
    dilation: tuple[int, int]
    label = "depthwise"

    @property
    def flops(self) -> Size:
        return 2 * self.output.count * self.filters.sizes[0] * self.filters.sizes[1]

    @property
    def activations(self) -> list[View]:
        return [self.source, *self.epilogue_views]

    def emit(self, team: Team) -> None:
        batch, height, width, channels = self.output.sizes
        # Neighbouring pixels share their loads, and a count that divides the width needs no code for a remainder.
        together = next((count for count in (8, 7, 6, 5, 4) if isinstance(width, int) and width % count == 0), 6)
        for unit in loop(*team.share(batch * height)):
            image, y = unravel(unit, (batch, height))
            for x, count in blocks(width, together):
                for channel, lanes in vectors(channels, machine().lanes):
                    for pixel, total in enumerate(self._sums([image, y, x, channel], count, lanes)):
                        self.finish(team, [image, y, x + pixel, channel], lanes, total)

    def _sums(self, index: list[Operand], count: int, lanes: Lanes) -> list[Value]:
        image, y, x, channel = index
        filter_height, filter_width, _ = self.filters.sizes
        totals = [Variable(constant(0.0, lanes.count)) for _ in range(count)]
        for tap_y in loop(0, filter_height):
            row = self.source.at(image, y * self.stride[0] + tap_y * self.dilation[0], x * self.stride[1], channel)
            for first, taps in blocks(filter_width, min(filter_width, _WIDEST_UNROLLED)):
                start = row + first * self.dilation[1] * self.source.strides[2]
                pixel_at = cache(lambda offset, start=start: (start + offset * self.source.strides[2]).load(lanes))
                for tap in range(taps):
                    weight = self.filters.at(tap_y, first + tap, channel).load(lanes)
                    for pixel, total in enumerate(totals):
                        total.value = fma(
                            pixel_at(pixel * self.stride[1] + tap * self.dilation[1]), weight, total.value
                        )
        return [total.value for total in totals]
