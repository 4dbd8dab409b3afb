"""The register tile under every product: a few rows times a panel of columns, with all sums in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from frostfold.runtime.engine.kernels.kernel import widened
from frostfold.runtime.engine.native.language import (
    ELEMENTS,
    FLOAT,
    INT,
    INT8,
    INT32,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    blocks,
    call,
    cases,
    ceil_div,
    constant,
    fma,
    loop,
    machine,
    select,
    smaller,
    when,
)
from frostfold.runtime.engine.native.machine import Machine

ROWS = 6
CACHE_LINE = 64
_UNROLL = 2

#: By row, then by vector of columns.
Sums = list[list[Variable]]


def most_vectors(target: Machine) -> int:
    """Each takes a register for every row's sum, and one for the panel. One more holds a row's element."""
    return (target.registers - 1) // (ROWS + 1)


def rows_of_tile(tile: Operand, rows: Operand) -> tuple[Operand, Operand]:
    """Its first row and their number. Tiles share the rows evenly, since one of a row or two would wait on its sums."""
    tiles = ceil_div(rows, ROWS)
    spare = tiles * ROWS - rows
    height = ROWS - spare // tiles
    is_short = tile < spare % tiles
    return tile * height - smaller(tile, spare % tiles), select(is_short, height - 1, height)


def steps_per_load(dtype: torch.dtype) -> int:
    """A panel of bf16 holds two steps in each 32-bit lane, since a shift or a mask then widens either."""
    return 2 if dtype == torch.bfloat16 else 1


@dataclass(frozen=True)
class Tile:
    """A kernel either emits it in place, or holds it in a field and calls it through `multiply`, by its address."""

    vectors: int
    dtype: torch.dtype = torch.float32
    PARAMETERS = 12

    def emit(self, *arguments: Value) -> None:
        row_count, source, offsets, steps, runs, run_stride, *rest = arguments
        panel, panel_stride, sums, accumulates, ahead, ahead_stride = rest
        lanes = Lanes(machine().lanes)
        lines = self.vectors * lanes.count * steps_per_load(self.dtype) * self.dtype.itemsize // CACHE_LINE
        upcoming = Variable(ahead)

        def prefetch() -> None:
            for _ in range(max(lines // 2, 1)):
                Pointer.at(upcoming.value, INT8).prefetch()
                upcoming.value += ahead_stride

        for count in cases(row_count, range(1, ROWS + 1)):
            rows = [Pointer.at(source) + Pointer.at(offsets, INT)[row] for row in range(count)]
            totals, weights = self.zeros(count), Variable(panel)
            for run in loop(0, runs):
                self.add_products(totals, rows, weights, panel_stride, steps, 1, run * run_stride, prefetch)
            places = [(Pointer.at(sums) + at * lanes.count, total) for at, total in enumerate(chain(*totals))]
            with when(accumulates > 0):
                for place, total in places:
                    total.value += place.load(lanes)
            for place, total in places:
                place.store(total.value, lanes)

    def zeros(self, rows: int) -> Sums:
        return [[Variable(constant(0.0, machine().lanes)) for _ in range(self.vectors)] for _ in range(rows)]

    def add_products(
        self,
        totals: Sums,
        rows: Sequence[Pointer],
        weights: Variable,
        panel_stride: Operand,
        steps: Operand,
        step_stride: Operand = 1,
        start: Operand = 0,
        before_each_load: Callable[[], None] = lambda: None,
    ) -> None:
        """The inner loop of every product. `weights` holds the panel's address, and ends up past these steps."""
        lanes, together = Lanes(machine().lanes), steps_per_load(self.dtype)
        for first, length in blocks(steps // together, _UNROLL if len(rows) >= ROWS - 1 else 1):
            for load in (first + offset for offset in range(length)):
                before_each_load()
                for part in range(together):
                    vectors = self._load(weights.value, lanes, part)
                    position = start + (load * together + part) * step_stride
                    for row, row_totals in zip(rows, totals, strict=True):
                        element = row[position]
                        for vector, total in zip(vectors, row_totals, strict=True):
                            total.value = fma(element, vector, total.value)
                weights.value += panel_stride * self.dtype.itemsize

    def _load(self, address: Value, lanes: Lanes, part: int) -> list[Value]:
        starts = range(0, self.vectors * lanes.count, lanes.count)
        if steps_per_load(self.dtype) == 1:
            stored = Pointer.at(address, ELEMENTS[self.dtype])
            return [widened((stored + start).load(lanes), self.dtype) for start in starts]
        pairs = ((Pointer.at(address, INT32) + start).load(lanes) for start in starts)
        return [(pair & -(1 << 16) if part else pair << 16).cast("bitcast", FLOAT) for pair in pairs]


def multiply(
    tile: Operand,
    sums: Pointer,
    *,
    rows: Operand,
    source: Pointer,
    offsets: Pointer,
    steps: Operand,
    panel: Pointer,
    panel_stride: Operand,
    runs: Operand = 1,
    run_stride: Operand = 0,
    accumulates: Operand = 0,
    ahead: Pointer | None = None,
    ahead_stride: Operand = 0,
) -> None:
    """sums[r] (+)= source[offsets[r] + u run_stride + s] panel[u, s], over all runs u and steps s.

    There are up to `ROWS` rows. The panel's rows are `panel_stride` elements apart, and those of `sums` are dense.
    Meanwhile the tile prefetches from `ahead` on, `ahead_stride` bytes for every two lines of the panel that it reads.
    """
    layout = (steps, runs, run_stride, panel, panel_stride)
    call(tile, rows, source, offsets, *layout, sums, accumulates, ahead or panel, ahead_stride)


def prefetch_stride(row_bytes: int, passes: Operand) -> Operand:
    """With which so many passes over one stretch of a panel fetch the whole next stretch."""
    per_prefetch = row_bytes // max(row_bytes // CACHE_LINE // 2, 1)
    return (per_prefetch + passes - 1) // passes
