"""Attention in blocks, with a running softmax, so that no matrix of scores exists in full.

Queries lie across the lanes. Keys and values are then the rows of the tile as they are, and need no packing, and the
softmax needs no sum across lanes.
"""

import math
from dataclasses import dataclass
from typing import Any

from frostfold.runtime.engine.kernels.functions import exp_of_negative
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.tile import ROWS, multiply
from frostfold.runtime.engine.native.language import (
    INT,
    INT32,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    across_lanes,
    ceil_div,
    constant,
    fma,
    lane_numbers,
    larger,
    loop,
    machine,
    on_stack,
    select,
    shuffle,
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
    """Queries, keys, values and output are [heads, position, feature], where heads may be several dimensions.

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
    #: For each count of vectors of queries, from one up: the tile for the scores, and the tile for the result.
    tiles: tuple[tuple[Any, Any], ...]
    label = "attention"

    @property
    def flops(self) -> Size:
        features = self.keys.sizes[-1] + self.values.sizes[-1]
        return (1 if self.is_causal else 2) * math.prod(self.output.sizes[:-1]) * self.keys.sizes[-2] * features

    @property
    def activations(self) -> list[View]:
        return [self.queries, self.keys, self.values, *self.epilogue_views]

    def emit(self, team: Team) -> None:
        *head_sizes, length, _ = self.output.sizes
        lanes = machine().lanes
        query_vectors = ceil_div(length, lanes)
        groups = ceil_div(query_vectors, len(self.tiles))
        for unit in loop(*team.share(math.prod(head_sizes) * groups)):
            group = unit % groups
            if self.is_causal:  # early and late queries take turns, or one thread would get all the long rows
                group = select((group % 2).equals(0), group // 2, groups - 1 - group // 2)
            first, end = group * query_vectors // groups, (group + 1) * query_vectors // groups
            _Block(self, unravel(unit // groups, head_sizes), first * lanes, end - first).emit(team)


class _Block:
    """The work for some vectors of queries of one head. Its scratch arrays are [row, query]."""

    def __init__(self, kernel: Attention, head: list[Operand], first_query: Value, vector_count: Value) -> None:
        self._kernel, self._head, self._first_query = kernel, head, first_query
        self._lanes = Lanes(machine().lanes)
        self._width = vector_count * self._lanes.count
        self._present = smaller(kernel.output.sizes[-2] - first_query, self._width)
        widest = len(kernel.tiles) * self._lanes.count
        depth, self._features = kernel.keys.sizes[-1], kernel.values.sizes[-1]
        self._queries, self._results = on_stack(depth * widest), on_stack(self._features * widest)
        self._scores = on_stack(_KEYS_PER_BLOCK * widest)
        self._peaks, self._totals = on_stack(widest), on_stack(widest)
        self._score_tile, self._result_tile = kernel.tiles[0]
        for count, (for_scores, for_results) in enumerate(kernel.tiles[1:], 2):
            self._score_tile = select(vector_count.equals(count), for_scores, self._score_tile)
            self._result_tile = select(vector_count.equals(count), for_results, self._result_tile)

    def emit(self, team: Team) -> None:
        kernel = self._kernel
        self._load_queries()
        key_count = kernel.keys.sizes[-2]
        if kernel.is_causal:
            key_count = smaller(self._first_query + self._present, key_count)
        for first_key in loop(0, key_count, _KEYS_PER_BLOCK):
            count = smaller(key_count - first_key, _KEYS_PER_BLOCK)
            self._score(first_key, count)
            for column in loop(0, self._width, self._lanes.count):
                self._softmax(first_key, count, column)
            self._add_values(first_key, count)
        self._store(team)

    def _load_queries(self) -> None:
        """Lanes past the last query repeat it."""
        kernel, count = self._kernel, self._lanes.count
        depth, square = kernel.keys.sizes[-1], on_stack(count * count)
        for column in loop(0, self._width, count):
            (self._peaks + column).store(constant(-math.inf, count), self._lanes)
            (self._totals + column).store(constant(0.0, count), self._lanes)
            for feature in loop(0, depth, count):
                present = Lanes.first(depth - feature, count)
                for lane in loop(0, count):
                    query = self._first_query + smaller(column + lane, self._present - 1)
                    row = kernel.queries.at(*self._head, query, feature).load(present)
                    (square + lane * count).store(row, self._lanes)
                _transpose(square, self._lanes)
                for row in loop(0, smaller(depth - feature, count)):
                    place = self._queries + (feature + row) * self._width + column
                    place.store((square + row * count).load(self._lanes), self._lanes)

    def _score(self, first_key: Operand, count: Operand) -> None:
        keys, offsets = self._kernel.keys, on_stack(ROWS, INT)
        for row in range(ROWS):
            offsets[row] = row * keys.strides[-2]
        for key in loop(0, count, ROWS):
            multiply(
                self._score_tile,
                self._scores + key * self._width,
                rows=smaller(count - key, ROWS),
                source=keys.at(*self._head, first_key + key),
                offsets=offsets,
                steps=keys.sizes[-1],
                panel=self._queries,
                panel_stride=self._width,
            )

    def _softmax(self, first_key: Operand, count: Operand, column: Operand) -> None:
        """Turns a block's scores into weights relative to the peak so far, and brings earlier sums to that peak."""
        kernel, lanes = self._kernel, self._lanes
        first_query, present = self._first_query + column, Lanes.first(self._present - column, lanes.count)
        old_peak = (self._peaks + column).load(lanes)
        peak = Variable(old_peak)
        for key in loop(0, count):
            place = self._scores + key * self._width + column
            score = place.load(lanes) * kernel.scale.number
            if kernel.mask is not None:
                score += kernel.mask.at(*self._head, first_key + key, first_query).load(
                    present, kernel.mask.strides[-1]
                )
            if kernel.is_causal:
                is_future = lane_numbers(lanes.count) < (first_key + key - first_query).cast("trunc", INT32)
                score += select(is_future, -math.inf, 0.0)
            place.store(score, lanes)
            peak.value = larger(peak.value, score)
        (self._peaks + column).store(peak.value, lanes)
        shift = select(peak.value.equals(-math.inf), 0.0, peak.value)

        total = Variable(constant(0.0, lanes.count))
        for key in loop(0, count):
            place = self._scores + key * self._width + column
            weight = exp_of_negative(place.load(lanes) - shift)
            place.store(weight, lanes)
            total.value += weight
        decay = exp_of_negative(old_peak - shift)
        (self._totals + column).store(fma((self._totals + column).load(lanes), decay, total.value), lanes)
        with when(first_key > 0):
            for feature in loop(0, self._features):
                place = self._results + feature * self._width + column
                place.store(place.load(lanes) * decay, lanes)

    def _add_values(self, first_key: Operand, count: Operand) -> None:
        values, offsets = self._kernel.values, on_stack(ROWS, INT)
        for row in range(ROWS):
            offsets[row] = row
        for feature in loop(0, self._features, ROWS):
            multiply(
                self._result_tile,
                self._results + feature * self._width,
                rows=smaller(self._features - feature, ROWS),
                source=values.at(*self._head, first_key, feature),
                offsets=offsets,
                steps=count,
                step_stride=values.strides[-2],
                panel=self._scores,
                panel_stride=self._width,
                accumulates=first_key,
            )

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
                _transpose(square, lanes)
                for lane in loop(0, smaller(self._present - column, lanes.count)):
                    index = [*self._head, self._first_query + column + lane, feature]
                    self._kernel.finish(team, index, present, (square + lane * lanes.count).load(lanes))
        with when(across_lanes(poison.value, Value.__add__).is_nan()):
            team.give_up()


def _transpose(square: Pointer, lanes: Lanes) -> None:
    """In place. Each round interleaves the upper half of the rows with the lower."""
    count, half = lanes.count, lanes.count // 2
    rows = [(square + row * count).load(lanes) for row in range(count)]
    zips = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + half], order) for row in range(half) for order in zips]
    for position, row in enumerate(rows):
        (square + position * count).store(row, lanes)
