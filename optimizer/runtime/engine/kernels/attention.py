"""Attention in blocks, with a running softmax, so that no matrix of scores exists in full.

Queries lie across the lanes. Keys and values are then the rows of the tile as they are, and need no packing, and the
softmax needs no sum across lanes.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from frostfold.runtime.engine.kernels.functions import exp_of_negative
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.single_query import SingleQuery
from frostfold.runtime.engine.kernels.tile import ROWS, Tile, most_vectors
from frostfold.runtime.engine.kernels.transposition import transpose
from frostfold.runtime.engine.native.language import (
    INT32,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    across_lanes,
    cases,
    ceil_div,
    constant,
    fma,
    lane_numbers,
    larger,
    loop,
    machine,
    on_stack,
    runs,
    select,
    smaller,
    unravel,
    vectors,
    when,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import Literal
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View

_KEYS_PER_BLOCK = 16 * ROWS


@dataclass(frozen=True)
class Attention(Kernel):
    """Queries, keys, values and output are [heads, position, feature], where heads are several dimensions.

    The last of those is a group, whose heads share their keys and values.

    A row whose keys are all masked gives zeros. Which rows a NaN reaches depends on torch's own blocks, so the kernel
    gives up if a result is not finite.
    """

    queries: View
    keys: View
    values: View
    #: [heads, key, query], and added to the scores.
    mask: View | None
    scale: Literal
    is_causal: bool
    #: If a call may have a single query: scratch memory of [heads, piece, partial result] for that.
    partials: View | None
    label = "attention"

    @property
    def flops(self) -> Size:
        features = self.keys.sizes[-1] + self.values.sizes[-1]
        return (1 if self.is_causal else 2) * math.prod(self.output.sizes[:-1]) * self.keys.sizes[-2] * features

    @property
    def activations(self) -> list[View]:
        return [self.queries, self.keys, self.values, *self.epilogue_views]

    def emit(self, team: Team) -> None:
        length = self.output.sizes[-2]
        if self.partials is None:
            self._emit_blocks(team)
        elif isinstance(length, int):
            SingleQuery(self).emit(team)
        else:
            with when(length.equals(1)):
                SingleQuery(self).emit(team)
            with when(length > 1):
                self._emit_blocks(team)

    def _emit_blocks(self, team: Team) -> None:
        *head_sizes, length, _ = self.output.sizes
        lanes = machine().lanes
        query_vectors = ceil_div(length, lanes)
        groups = ceil_div(query_vectors, most_vectors(machine()))
        counts: Collection[int] = range(1, most_vectors(machine()) + 1)
        if isinstance(length, int):
            counts = {query_vectors // groups, ceil_div(query_vectors, groups)}
        scratch = _Scratch.for_queries(max(counts) * lanes, self.keys.sizes[-1], self.values.sizes[-1])
        for unit in loop(*team.share(math.prod(head_sizes) * groups)):
            group = unit % groups
            if self.is_causal:  # early and late queries take turns, or one thread would get all the long rows
                group = select((group % 2).equals(0), group // 2, groups - 1 - group // 2)
            first, end = group * query_vectors // groups, (group + 1) * query_vectors // groups
            for count in cases(end - first, sorted(counts)):
                _Block(self, unravel(unit // groups, head_sizes), first * lanes, Tile(count), scratch).emit(team)


@dataclass(frozen=True)
class _Scratch:
    """Arrays of [row, query] on the thread's stack."""

    queries: Pointer
    scores: Pointer
    results: Pointer

    @classmethod
    def for_queries(cls, count: int, depth: int, features: int) -> "_Scratch":
        return cls(on_stack(depth * count), on_stack(_KEYS_PER_BLOCK * count), on_stack(features * count))


class _Block:
    """The work for as many queries of one head as the tile has columns."""

    def __init__(
        self, kernel: Attention, head: list[Operand], first_query: Value, tile: Tile, scratch: _Scratch
    ) -> None:
        self._kernel, self._head, self._first_query, self._tile = kernel, head, first_query, tile
        self._lanes = Lanes(machine().lanes)
        self._width = tile.vectors * self._lanes.count
        self._columns = range(0, self._width, self._lanes.count)
        self._present = smaller(kernel.output.sizes[-2] - first_query, self._width)
        self._features = kernel.values.sizes[-1]
        self._queries, self._scores, self._results = scratch.queries, scratch.scores, scratch.results
        #: For each vector of queries: the highest score so far, and the sum of the weights relative to it.
        self._peaks = [Variable(constant(-math.inf, self._lanes.count)) for _ in self._columns]
        self._totals = on_stack(self._width)

    def emit(self, team: Team) -> None:
        kernel = self._kernel
        self._load_queries()
        key_count = kernel.keys.sizes[-2]
        if kernel.is_causal:
            key_count = smaller(self._first_query + self._present, key_count)
        for first_key in loop(0, key_count, _KEYS_PER_BLOCK):
            count = smaller(key_count - first_key, _KEYS_PER_BLOCK)
            old_peaks = [peak.value for peak in self._peaks]
            self._score(first_key, count)
            self._add_values(first_key, count, self._softmax(count, old_peaks))
        self._store(team)

    def _load_queries(self) -> None:
        """Lanes past the last query repeat it."""
        kernel, count = self._kernel, self._lanes.count
        depth, square = kernel.keys.sizes[-1], on_stack(count * count)
        for column in loop(0, self._width, count):
            (self._totals + column).store(constant(0.0, count), self._lanes)
            for feature in loop(0, self._features):
                (self._results + feature * self._width + column).store(constant(0.0, count), self._lanes)
            for feature, present in vectors(depth, count):
                for lane in loop(0, count):
                    query = self._first_query + smaller(column + lane, self._present - 1)
                    row = kernel.queries.at(*self._head, query, feature).load(present)
                    (square + lane * count).store(row, self._lanes)
                transpose(square, self._lanes)
                for row in loop(0, smaller(depth - feature, count)):
                    place = self._queries + (feature + row) * self._width + column
                    place.store((square + row * count).load(self._lanes), self._lanes)

    def _score(self, first_key: Operand, count: Operand) -> None:
        """Also raises the peaks. A ragged tile repeats its last key."""
        keys = self._kernel.keys
        for start in loop(0, count, ROWS):
            positions = [first_key + smaller(start + row, count - 1) for row in range(ROWS)]
            sums, rows = self._tile.zeros(ROWS), [keys.at(*self._head, key) for key in positions]
            self._tile.add_products(sums, rows, Variable(self._queries.address()), self._width, keys.sizes[-1])
            for row, key in enumerate(positions):
                for column, total, peak in zip(self._columns, sums[row], self._peaks, strict=True):
                    score = self._masked(total.value * self._kernel.scale.number, key, column)
                    (self._scores + (start + row) * self._width + column).store(score, self._lanes)
                    peak.value = larger(peak.value, score)

    def _masked(self, score: Value, key: Operand, column: int) -> Value:
        kernel, lanes, first_query = self._kernel, self._lanes.count, self._first_query + column
        if kernel.mask is not None:
            present = Lanes.first(self._present - column, lanes)
            score += kernel.mask.at(*self._head, key, first_query).load(present, kernel.mask.strides[-1])
        if kernel.is_causal:
            is_future = lane_numbers(lanes) < (key - first_query).cast("trunc", INT32)
            score += select(is_future, -math.inf, 0.0)
        return score

    def _softmax(self, count: Operand, old_peaks: list[Value]) -> list[Value]:
        """Turns a block's scores into weights relative to the peaks. Returns what brings earlier sums to those."""
        lanes = self._lanes
        shifts = [select(peak.value.equals(-math.inf), 0.0, peak.value) for peak in self._peaks]
        totals = [Variable(constant(0.0, lanes.count)) for _ in self._columns]
        for key in loop(0, count):
            for column, shift, total in zip(self._columns, shifts, totals, strict=True):
                place = self._scores + key * self._width + column
                weight = exp_of_negative(place.load(lanes) - shift)
                place.store(weight, lanes)
                total.value += weight
        decays = [exp_of_negative(old - shift) for old, shift in zip(old_peaks, shifts, strict=True)]
        for column, decay, total in zip(self._columns, decays, totals, strict=True):
            (self._totals + column).store(fma((self._totals + column).load(lanes), decay, total.value), lanes)
        return decays

    def _add_values(self, first_key: Operand, count: Operand, decays: list[Value]) -> None:
        values, lanes = self._kernel.values, self._lanes
        for feature, height in runs(self._features, ROWS):
            rows = [values.at(*self._head, first_key, feature + row) for row in range(height)]
            sums, weights = self._tile.zeros(height), Variable(self._scores.address())
            self._tile.add_products(sums, rows, weights, self._width, count, values.strides[-2])
            for row, totals in enumerate(sums):
                for column, total, decay in zip(self._columns, totals, decays, strict=True):
                    place = self._results + (feature + row) * self._width + column
                    place.store(fma(place.load(lanes), decay, total.value), lanes)

    def _store(self, team: Team) -> None:
        lanes = self._lanes
        square, poison = on_stack(lanes.count * lanes.count), Variable(constant(0.0, lanes.count))
        for column in loop(0, self._width, lanes.count):
            total = (self._totals + column).load(lanes)
            factor = select(total.equals(0.0), 0.0, 1.0 / total)
            for feature, present in vectors(self._features, lanes.count):
                for row in loop(0, lanes.count):
                    place = self._results + smaller(feature + row, self._features - 1) * self._width + column
                    result = place.load(lanes) * factor
                    poison.value = fma(result, 0.0, poison.value)  # a NaN once any result is not finite
                    (square + row * lanes.count).store(result, lanes)
                transpose(square, lanes)
                for lane in loop(0, smaller(self._present - column, lanes.count)):
                    index = [*self._head, self._first_query + column + lane, feature]
                    self._kernel.finish(team, index, present, (square + lane * lanes.count).load(lanes))
        with when(across_lanes(poison.value, Value.__add__).is_nan()):
            team.give_up()
