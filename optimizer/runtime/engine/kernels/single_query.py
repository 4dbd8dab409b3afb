"""Attention for one query of each head, as in a step of generation. Its time goes to reading the keys and values.

So the heads of a group take each block of those in turn, while it is in cache, and threads share the keys in pieces.
Features lie across the lanes. Each piece leaves a partial result, and a second pass joins them.
"""

import math
from typing import TYPE_CHECKING

from frostfold.runtime.engine.kernels.functions import exp_of_negative
from frostfold.runtime.engine.kernels.tile import CACHE_LINE, ROWS, Tile, most_vectors
from frostfold.runtime.engine.native.language import (
    INT8,
    Lanes,
    Operand,
    Pointer,
    Value,
    Variable,
    across_lanes,
    ceil_div,
    constant,
    fma,
    larger,
    loop,
    machine,
    on_stack,
    runs,
    select,
    shuffle,
    smaller,
    splat,
    unravel,
    when,
)
from frostfold.runtime.engine.native.threads import Team

if TYPE_CHECKING:
    from frostfold.runtime.engine.kernels.attention import Attention

MOST_PIECES = 16
_KEYS_PER_BLOCK, _KEYS_PER_TWO_PIECES = 64, 256


def partial_size(features: int, lanes: int) -> int:
    """The weighted values, then a vector that repeats the highest score, and one whose lanes add up to the weights."""
    return features + 2 * lanes


class SingleQuery:
    """Keys and values must be whole vectors wide. Neither pieces nor results depend on the number of threads."""

    def __init__(self, kernel: "Attention") -> None:
        assert kernel.partials is not None
        self._kernel, self._partials, self._lanes = kernel, kernel.partials, Lanes(machine().lanes)
        *self._head_sizes, self._group, _, self._features = kernel.output.sizes
        self._key_count, self._depth = kernel.keys.sizes[-2:]
        self._peak, self._total = self._features, self._features + self._lanes.count
        self._pieces = smaller(2 * ceil_div(self._key_count, _KEYS_PER_TWO_PIECES), MOST_PIECES)
        #: For each head of the group: a block's weights, and what brings its earlier sums to the new peak.
        self._weights, self._decays = on_stack(self._group * _KEYS_PER_BLOCK), on_stack(self._group * self._lanes.count)

    def emit(self, team: Team) -> None:
        per_piece = ceil_div(self._key_count, self._pieces * self._lanes.count) * self._lanes.count
        for unit in loop(*team.share(math.prod(self._head_sizes) * self._pieces)):
            head, piece = unravel(unit // self._pieces, self._head_sizes), unit % self._pieces
            for member in loop(0, self._group):
                self._clear(self._partials.at(*head, member, piece))
            end = smaller((piece + 1) * per_piece, self._key_count)
            for first_key in loop(piece * per_piece, end, _KEYS_PER_BLOCK):
                count = smaller(end - first_key, _KEYS_PER_BLOCK)
                for member in loop(0, self._group):
                    self._weigh([*head, member], piece, first_key, count)
                self._add_values(head, piece, first_key, count, smaller(first_key + 2 * _KEYS_PER_BLOCK, end) - 1)
        team.barrier()
        for unit in loop(*team.share(math.prod(self._head_sizes) * self._group)):
            self._join(team, unravel(unit, [*self._head_sizes, self._group]))

    def _filled(self, number: float) -> Value:
        return constant(number, self._lanes.count)

    def _clear(self, partial: Pointer) -> None:
        for place in range(0, self._total + 1, self._lanes.count):
            (partial + place).store(self._filled(-math.inf if place == self._peak else 0.0), self._lanes)

    def _weigh(self, head: list[Operand], piece: Operand, first_key: Operand, count: Operand) -> None:
        """Leaves a block's weights, relative to the highest score of the piece so far."""
        lanes, partial = self._lanes, self._partials.at(*head, piece)
        weights, old_peak = self._weights + head[-1] * _KEYS_PER_BLOCK, (partial + self._peak).load(lanes)
        peaks = Variable(old_peak)
        for start in loop(0, count, lanes.count):
            scores = self._scores(head, first_key + start, count - start)
            (weights + start).store(scores, lanes)
            peaks.value = larger(peaks.value, scores)
        peak = splat(across_lanes(peaks.value, larger), lanes.count)
        decay = _weight(old_peak, peak)
        total = Variable((partial + self._total).load(lanes) * decay)
        for start in loop(0, count, lanes.count):
            weight = _weight((weights + start).load(lanes), peak)
            (weights + start).store(weight, lanes)
            total.value += weight
        (partial + self._peak).store(peak, lanes)
        (partial + self._total).store(total.value, lanes)
        (self._decays + head[-1] * lanes.count).store(decay, lanes)

    def _scores(self, head: list[Operand], first_key: Operand, count: Operand) -> Value:
        """Of a vector of keys, whose values it prefetches. Lanes past `count` repeat the last key, with no weight."""
        kernel, lanes = self._kernel, self._lanes
        features = range(0, self._depth, lanes.count)
        query = [kernel.queries.at(*head, 0, feature).load(lanes) for feature in features]

        def products(lane: int) -> Value:
            key = first_key + smaller(lane, count - 1)
            _prefetch(kernel.values.at(*head, key), self._features)
            total = self._filled(0.0)
            for feature, part in zip(features, query, strict=True):
                total = fma(kernel.keys.at(*head, key, feature).load(lanes), part, total)
            return total

        def sums(first: int, number: int) -> Value:
            """The lanes hold so many keys one after another, each as a few terms of its sum."""
            if number == 1:
                return products(first)
            halves = sums(first, number // 2), sums(first + number // 2, number // 2)
            return shuffle(*halves, range(0, 2 * lanes.count, 2)) + shuffle(*halves, range(1, 2 * lanes.count, 2))

        scores, present = sums(0, lanes.count) * kernel.scale.number, Lanes.first(count, lanes.count)
        if kernel.mask is not None:
            # The mask is dense, so with one query it either repeats or has its keys side by side.
            stride = kernel.mask.strides[-2]
            scores += kernel.mask.at(*head, first_key).load(present, 0 if isinstance(stride, int) and not stride else 1)
        assert present.mask is not None
        masked: Value = select(present.mask, scores, -math.inf)
        return masked

    def _add_values(self, head: list[Operand], piece: Operand, first_key: Operand, count: Operand, last: Value) -> None:
        """Meanwhile prefetches the keys of the next block, up to `last`."""
        kernel, lanes = self._kernel, self._lanes
        upcoming = Variable(first_key + _KEYS_PER_BLOCK)

        def prefetch() -> None:
            _prefetch(kernel.keys.at(*head, 0, smaller(upcoming.value, last)), self._depth)
            upcoming.value += 1

        for first_member, height in runs(self._group, ROWS):
            rows = [self._weights + (first_member + row) * _KEYS_PER_BLOCK for row in range(height)]
            for first_vector, width in runs(self._features // lanes.count, most_vectors(machine())):
                tile, feature = Tile(width), first_vector * lanes.count
                sums, values = tile.zeros(height), Variable(kernel.values.at(*head, 0, first_key, feature).address())
                tile.add_products(sums, rows, values, kernel.values.strides[-2], count, before_each_load=prefetch)
                for row, totals in enumerate(sums):
                    decay = (self._decays + (first_member + row) * lanes.count).load(lanes)
                    for vector, total in enumerate(totals):
                        place = self._partials.at(*head, first_member + row, piece, feature + vector * lanes.count)
                        place.store(fma(place.load(lanes), decay, total.value), lanes)

    def _join(self, team: Team, head: list[Operand]) -> None:
        lanes, factors = self._lanes, on_stack(MOST_PIECES * self._lanes.count)
        peak, totals, poison = (Variable(self._filled(number)) for number in (-math.inf, 0.0, 0.0))
        for piece in loop(0, self._pieces):
            peak.value = larger(peak.value, self._partials.at(*head, piece, self._peak).load(lanes))
        for piece in loop(0, self._pieces):
            factor = _weight(self._partials.at(*head, piece, self._peak).load(lanes), peak.value)
            (factors + piece * lanes.count).store(factor, lanes)
            totals.value = fma(self._partials.at(*head, piece, self._total).load(lanes), factor, totals.value)
        total = across_lanes(totals.value, Value.__add__)
        scale = select(total.equals(0.0), 0.0, 1.0 / total)
        for feature in loop(0, self._features, lanes.count):
            joined = Variable(self._filled(0.0))
            for piece in loop(0, self._pieces):
                factor = (factors + piece * lanes.count).load(lanes)
                joined.value = fma(self._partials.at(*head, piece, feature).load(lanes), factor, joined.value)
            result = joined.value * scale
            poison.value = fma(result, 0.0, poison.value)  # a NaN once any result is not finite
            self._kernel.finish(team, [*head, 0, feature], lanes, result)
        with when(across_lanes(poison.value, Value.__add__).is_nan()):
            team.give_up()


def _weight(score: Value, peak: Value) -> Value:
    """Zero where everything is masked."""
    return exp_of_negative(score - select(peak.equals(-math.inf), 0.0, peak))


def _prefetch(row: Pointer, floats: int) -> None:
    for line in range(0, floats * 4, CACHE_LINE):
        (row.to(INT8) + line).prefetch()
