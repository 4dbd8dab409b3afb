"""The register tile under every product: a few rows times a panel of columns, with all sums in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle

import torch

from frostfold.runtime.engine.kernels.kernel import widened
from frostfold.runtime.engine.native.language import (
    ELEMENTS,
    FLOAT,
    INT,
    INT8,
    INT16,
    INT32,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    add_dot_products,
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
    splat,
    when,
)
from frostfold.runtime.engine.native.machine import Machine

ROWS = 6
CACHE_LINE = 64
_UNROLL = 2
# Tiles share their rows evenly, so one with no more than this has no others beside it.
_SURELY_ALONE = 2
# How many bytes ahead the scales of groups are prefetched.
_FACTORS_AHEAD = 2048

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


def steps_per_word(dtype: torch.dtype) -> int:
    return 4 // dtype.itemsize


def steps_per_load(dtype: torch.dtype) -> int:
    """A panel holds several steps in each 32-bit lane, where shifts can widen them. fp16 has its own instruction."""
    return 1 if dtype == torch.float16 else steps_per_word(dtype)


@dataclass(frozen=True)
class Groups:
    """How a panel of int8 is scaled: each group of steps has its own row of scales, and perhaps of zeros."""

    size: int
    #: Whether each byte holds two steps.
    has_nibbles: bool
    scales: torch.dtype
    zeros: torch.dtype | None

    @property
    def steps_per_load(self) -> int:
        return 8 if self.has_nibbles else 4


@dataclass(frozen=True)
class Tile:
    """A kernel either emits it in place, or holds it in a field and calls it through `multiply`, by its address."""

    vectors: int
    #: Of the panel.
    dtype: torch.dtype = torch.float32
    #: Of the rows, and so of the multiplications: fp32, or one of those that `add_dot_products` takes.
    operand: torch.dtype = torch.float32
    groups: Groups | None = None
    #: Whether the program's weights outgrow every cache. A lone tile then keeps them out, which spares all other data.
    streams: bool = False
    PARAMETERS = 14

    @property
    def _steps_per_load(self) -> int:
        return self.groups.steps_per_load if self.groups else steps_per_load(self.dtype)

    @property
    def parts(self) -> int:
        """The vectors of operands that each loaded vector unpacks to."""
        return self._steps_per_load // steps_per_word(self.operand)

    def emit(self, *arguments: Value) -> None:
        row_count, source, offsets, steps, runs, run_stride, *rest = arguments
        panel, panel_stride, sums, accumulates, ahead, ahead_stride, scales, zeros = rest
        lanes = Lanes(machine().lanes)
        lines = self.vectors * lanes.count * steps_per_load(self.dtype) * self.dtype.itemsize // CACHE_LINE
        upcoming = Variable(ahead)

        def prefetch(is_read_once: bool) -> None:
            for _ in range(max(lines, 1)):
                Pointer.at(upcoming.value, INT8).prefetch(is_read_once=is_read_once)
                upcoming.value += ahead_stride

        for count in cases(row_count, range(1, ROWS + 1)):
            rows = [Pointer.at(source, ELEMENTS[self.operand]) + Pointer.at(offsets, INT)[row] for row in range(count)]
            places = [Pointer.at(sums) + at * lanes.count for at in range(count * self.vectors)]
            add = partial(self.add_products, rows=rows, weights=Variable(panel), panel_stride=panel_stride)
            add = partial(add, before_each_load=partial(prefetch, self.streams and count <= _SURELY_ALONE))
            if self.groups:
                with when(accumulates.equals(0)):
                    for place in places:
                        place.store(constant(0.0, lanes.count), lanes)
                for group in loop(0, runs):
                    self._add_group(add, places, group, scales, zeros)
                continue
            totals = self.zeros(count)
            for run in loop(0, runs):
                add(totals, steps=steps, start=run * run_stride)
            results = [Variable(self.in_fp32(total)) for total in chain(*totals)]
            with when(accumulates > 0):
                for place, result in zip(places, results, strict=True):
                    result.value += place.load(lanes)
            for place, result in zip(places, results, strict=True):
                place.store(result.value, lanes)

    def _add_group(
        self, add: Callable[..., None], places: list[Pointer], group: Value, scales: Value, zeros: Value
    ) -> None:
        groups, lanes = self.groups, Lanes(machine().lanes)
        assert groups is not None

        def row_of(address: Value, dtype: torch.dtype) -> list[Value]:
            row = Pointer.at(address, ELEMENTS[dtype]) + group * (self.vectors * lanes.count)
            for line in range(0, self.vectors * lanes.count * dtype.itemsize, CACHE_LINE):
                (row.to(INT8) + (line + _FACTORS_AHEAD)).prefetch()
            return [widened((row + vector * lanes.count).load(lanes), dtype) for vector in range(self.vectors)]

        totals = self.zeros(len(places) // self.vectors)
        add(totals, steps=groups.size, start=group * groups.size, zeros=groups.zeros and row_of(zeros, groups.zeros))
        for place, total, scale in zip(places, chain(*totals), cycle(row_of(scales, groups.scales))):
            place.store(fma(self.in_fp32(total), scale, place.load(lanes)), lanes)

    def zeros(self, rows: int) -> Sums:
        element = FLOAT if self.operand.is_floating_point else INT32
        return [[Variable(constant(0, machine().lanes, element)) for _ in range(self.vectors)] for _ in range(rows)]

    def in_fp32(self, total: Variable) -> Value:
        return total.value if self.operand.is_floating_point else total.value.cast("sitofp", FLOAT)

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
        zeros: Sequence[Value] | None = None,
    ) -> None:
        """The inner loop of every product. `weights` holds the panel's address, and ends up past these steps."""
        unroll = _UNROLL if len(rows) >= ROWS - 1 and self.parts <= 2 else 1
        for first, length in blocks(steps // self._steps_per_load, unroll):
            for load in (first + offset for offset in range(length)):
                before_each_load()
                for part in range(self.parts):
                    vectors = [self._load(weights.value, vector, part) for vector in range(self.vectors)]
                    if zeros:
                        vectors = [vector - zero for vector, zero in zip(vectors, zeros, strict=True)]
                    step = load * self._steps_per_load + part * steps_per_word(self.operand)
                    for row, row_totals in zip(rows, totals, strict=True):
                        self._add_row(row + (start + step * step_stride), vectors, row_totals)
                weights.value += panel_stride * self.dtype.itemsize

    def _add_row(self, place: Pointer, vectors: list[Value], totals: list[Variable]) -> None:
        is_plain = self.operand == torch.float32
        element = splat((place if is_plain else place.to(INT32))[0], machine().lanes)
        for vector, total in zip(vectors, totals, strict=True):
            if is_plain:
                total.value = fma(element, vector, total.value)
            else:
                total.value = add_dot_products(total.value, element, vector, self.operand)

    def _load(self, address: Value, vector: int, part: int) -> Value:
        lanes = Lanes(machine().lanes)
        if self._steps_per_load == 1:
            return widened((Pointer.at(address, ELEMENTS[self.dtype]) + vector * lanes.count).load(lanes), self.dtype)
        words = (Pointer.at(address, INT32) + vector * lanes.count).load(lanes)
        if self.parts == 1:
            return words
        if self.dtype == torch.bfloat16:
            return (words & -(1 << 16) if part else words << 16).cast("bitcast", FLOAT)
        bits = 32 // self._steps_per_load
        if self.operand == torch.int16:
            return ((words.reinterpret(INT16) << (16 - bits * (part + 1))) >> (16 - bits)).reinterpret(INT32)
        return ((words << (32 - bits * (part + 1))) >> (32 - bits)).cast("sitofp", FLOAT)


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
    scales: Pointer | None = None,
    zeros: Pointer | None = None,
) -> None:
    """sums[r] (+)= source[offsets[r] + u run_stride + s] panel[u, s], over all runs u and steps s.

    There are up to `ROWS` rows. The panel's rows are `panel_stride` elements apart, and those of `sums` are dense.
    Meanwhile the tile prefetches from `ahead` on, `ahead_stride` bytes for every line of the panel that it reads.
    A tile with groups takes each as a run, with a dense row of `scales` and of `zeros` for it.
    """
    layout = (steps, runs, run_stride, panel, panel_stride)
    call(tile, rows, source, offsets, *layout, sums, accumulates, ahead or panel, ahead_stride, scales or 0, zeros or 0)


def prefetch_stride(row_bytes: int, passes: Operand) -> Operand:
    """With which so many passes over one stretch of a panel fetch the whole next stretch."""
    per_prefetch = row_bytes // max(row_bytes // CACHE_LINE, 1)
    return (per_prefetch + passes - 1) // passes
