"""Matrix products. A convolution is one whose rows are overlapping windows of an image."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.tile import (
    ROWS,
    multiply,
    prefetch_stride,
    rows_of_tile,
    steps_per_load,
    steps_per_word,
)
from frostfold.runtime.engine.native.language import (
    INT,
    INT8,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    ceil_div,
    loop,
    machine,
    on_stack,
    repeat_while,
    select,
    smaller,
    unravel,
    when,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan import sizes
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import Constant, View, merging

# The words of a row that all rows take before any takes the next, while that stretch of the panel is in cache.
_STRETCH = 768
# The most tiles of rows that go through one panel before the next panel is begun.
_MOST_TILES = 22
# Weights of this many bytes stay in cache, so a few rows at a time go through all panels and stay in cache as well.
_RESIDENT_BYTES, _TILES_IF_RESIDENT = 256 * 1024, 4
# A lone tile reads each weight once, and waits for memory. It prefetches only this far ahead.
_NEAR_BYTES = 4096


@dataclass(frozen=True)
class Product(Kernel):
    """output[batch, rows, column] is the epilogue of the sum of source[batch, rows, taps, step] times the weight.

    Batch, rows and taps may each be several dimensions. `panels` is [batch, panel, taps and steps, column], with the
    steps that one load holds as a part of the last dimension.
    """

    source: View
    panels: View
    tile: Any
    #: The start of each panel of the next product, so that a thread can prefetch the one that it will begin with.
    upcoming: View | None = field(default=None, kw_only=True)
    label = "product"

    @property
    def _batch_rank(self) -> int:
        return self.panels.rank - 3

    @property
    def _sum_sizes(self) -> tuple[Size, ...]:
        return self.source.sizes[self.output.rank - 1 :]

    @property
    def flops(self) -> Size:
        return 2 * self.output.count * math.prod(self._sum_sizes) // steps_per_word(self.source.dtype)

    @property
    def weight_bytes(self) -> Size:
        return self.panels.bytes_reached if isinstance(self.panels.buffer, Constant) else 0

    @property
    def activations(self) -> list[View]:
        return [self.source, *self.epilogue_views]

    @property
    def streamed_panels(self) -> View | None:
        """The start of each panel, if they come from memory while the product runs."""
        if self.is_resident or not (isinstance(self.panels.buffer, Constant) and self.panels.is_contiguous()):
            return None
        return self.panels.restrided([math.prod(self.panels.sizes[:-2])], [math.prod(self.panels.sizes[-2:])])

    def simplified(self) -> Self:
        merged, _ = merging([self.source, *self.epilogue_views], self._batch_rank, self.output.rank - 1)
        kernel = replace(self, source=merged(self.source)).with_epilogue_views(merged)
        source = merging([kernel.source], kernel.output.rank - 1, kernel.source.rank)[0](kernel.source)
        return replace(kernel, source=source if source.has_dense_rows else source.insert(-1))

    def emit(self, team: Team) -> None:
        """A unit of work is one tile of rows in one panel, so that any number of threads gets even shares."""
        batch_sizes, row_sizes = self.output.sizes[: self._batch_rank], self.output.sizes[self._batch_rank : -1]
        tiles, panels = ceil_div(math.prod(row_sizes), ROWS), self.panels.sizes[-3]
        most = _TILES_IF_RESIDENT if self.is_resident else _MOST_TILES
        per_chunk = ceil_div(tiles, ceil_div(tiles, most))
        sums = on_stack(most * ROWS * self._width)

        first, end = team.share(math.prod(batch_sizes) * panels * tiles)
        unit = Variable(first)
        for _ in repeat_while(lambda: unit.value < end):
            batch, within_batch = unit.value // (panels * tiles), unit.value % (panels * tiles)
            chunk, within_chunk = within_batch // (panels * per_chunk), within_batch % (panels * per_chunk)
            in_chunk = smaller(tiles - chunk * per_chunk, per_chunk)
            panel, skipped = within_chunk // in_chunk, within_chunk % in_chunk
            count = smaller(in_chunk - skipped, end - unit.value)
            unit.value += count
            first_tile = chunk * per_chunk + skipped
            self._emit_panel(team, unravel(batch, batch_sizes), panel, first_tile, count, sums, unit.value >= end)

    @property
    def _width(self) -> int:
        return int(self.panels.sizes[-1] // steps_per_load(self.panels.dtype))

    @property
    def _steps_per_load(self) -> int:
        return steps_per_load(self.panels.dtype)

    @property
    def _indivisible_steps(self) -> int:
        return self._steps_per_load

    @property
    def _taps_per_call(self) -> Size:
        """Short taps go to the tile together, as its runs."""
        *taps, depth = self._sum_sizes
        return taps[-1] if taps and isinstance(depth, int) and taps[-1] * depth <= self._longest_stretch else 1

    @property
    def _longest_stretch(self) -> int:
        return _STRETCH * steps_per_word(self.source.dtype)

    def _runs(self, panel: Operand, start: Operand, steps: Operand) -> dict[str, Any]:
        """How the tile is to go through this stretch."""
        return {"steps": steps, "runs": self._taps_per_call, "run_stride": self.source.strides[-2]}

    @property
    def is_resident(self) -> bool:
        weights = self.panels.sizes[-3:]
        return sizes.is_static(*weights) and math.prod(weights) * self.panels.dtype.itemsize <= _RESIDENT_BYTES

    def _following(self, team: Team, behind: Pointer, is_last: Value) -> Operand:
        """The address of the stretch of weights that this thread will read next."""
        if self.upcoming is None:
            return behind.address()
        first_panel, _ = team.share(self.upcoming.sizes[0])
        return select(is_last, self.upcoming.at(first_panel).address(), behind.address())

    def _emit_panel(
        self,
        team: Team,
        batch: list[Operand],
        panel: Value,
        first_tile: Value,
        tiles: Value,
        sums: Pointer,
        is_last: Value,
    ) -> None:
        row_sizes, together = self.output.sizes[self._batch_rank : -1], self._steps_per_load
        row_strides = self.source.strides[self._batch_rank : self.output.rank - 1]
        *taps, depth = self._sum_sizes
        runs, least = self._taps_per_call, self._indivisible_steps
        taps = taps[:-1] if runs > 1 else taps
        stretch = ceil_div(depth // least, ceil_div(depth, self._longest_stretch)) * least
        stretches = ceil_div(depth, stretch)
        turns = math.prod(taps) * stretches
        offsets, row_bytes = on_stack(ROWS, INT), self.panels.sizes[-1] * self.panels.dtype.itemsize

        for turn in loop(0, turns):
            tap, start = turn // stretches, turn % stretches * stretch
            steps = smaller(depth - start, stretch)
            source = self.source.at(*batch, *[0] * len(row_sizes), *unravel(tap, taps)) + start
            weights = self.panels.at(*batch, panel, (tap * runs * depth + start) // together)
            loads = runs * steps // together
            following = self._following(team, weights + loads * self.panels.strides[-2], is_last & (turn >= turns - 1))
            following = Pointer.at(select(tiles > 1, following, weights.address() + _NEAR_BYTES), INT8)
            for tile in loop(0, tiles):
                first_row, rows = rows_of_tile(first_tile + tile, math.prod(row_sizes))
                for row in range(ROWS):
                    position = unravel(first_row + row, row_sizes)
                    offsets[row] = sum(each * stride for each, stride in zip(position, row_strides, strict=True))
                own = sums + (0 if isinstance(turns, int) and turns == 1 else tile * (ROWS * self._width))
                multiply(
                    self.tile,
                    own,
                    rows=rows,
                    source=source,
                    offsets=offsets,
                    **self._runs(panel, start, steps),
                    panel=weights,
                    panel_stride=self.panels.strides[-2],
                    accumulates=turn,
                    ahead=None if self.is_resident else following + tile * loads * row_bytes // tiles,
                    ahead_stride=0 if self.is_resident else prefetch_stride(row_bytes, tiles),
                )
                with when(turn >= turns - 1):
                    for row in loop(0, rows):
                        index = [*batch, *unravel(first_row + row, row_sizes)]
                        finish_row(self, team, index, panel * self._width, own + row * self._width, self._width)


def finish_row(kernel: Kernel, team: Team, index: list[Operand], start: Operand, sums: Pointer, width: int) -> None:
    """Finishes the `width` sums of the output's columns from `start` on, as far as those exist."""
    columns, whole = kernel.output.sizes[-1], Lanes(machine().lanes)
    if isinstance(columns, int) and columns % width == 0:
        for offset in range(0, width, whole.count):
            kernel.finish(team, [*index, start + offset], whole, (sums + offset).load(whole))
        return
    present = smaller(columns - start, width)
    for offset in loop(0, present, whole.count):
        is_whole = isinstance(columns, int) and columns % whole.count == 0
        lanes = whole if is_whole else Lanes.first(present - offset, whole.count)
        kernel.finish(team, [*index, start + offset], lanes, (sums + offset).load(whole))
