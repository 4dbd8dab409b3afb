"""Rounds the input of a product to integers, as `graph.input_rounding` describes it."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from frostfold.graph.input_rounding import INT8_STEPS, LARGEST_INT16, LONGEST_ROW
from frostfold.runtime.engine.kernels.functions import ROUNDER
from frostfold.runtime.engine.kernels.kernel import Kernel, evaluate
from frostfold.runtime.engine.native.language import (
    ELEMENTS,
    INT32,
    Lanes,
    Operand,
    Value,
    Variable,
    across_lanes,
    constant,
    fma,
    lane_numbers,
    larger,
    loop,
    machine,
    math_function,
    on_stack,
    select,
    shuffle,
    smaller,
    unravel,
    vectors,
    when,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.views import View

#: A row waits on the stack between its two passes.
LONGEST_QUANTIZED = 32 * 1024
#: The threads measure an image in this many parts.
IMAGE_PARTS = 16
# The squares of smaller values could vanish from a row's length.
_SMALLEST_SQUARED = 1e-15


@dataclass(frozen=True)
class Quantize(Kernel):
    """Stores its epilogue as levels of uint8 or int16, with a scale for each row. It gives up if one is not finite."""

    #: [rows, 2]: the step, and minus the level of zero. Whoever reads the output reads these too.
    scales: View
    #: The width of the Hadamard transform that comes first.
    rotation: int
    #: Level i is stored beside level i + `pairing`, which is the order in which the tile unpacks narrow weights.
    pairing: int
    #: The step, if the program itself has rounded the input to 256 levels.
    grid: float | None
    label = "quantize"

    def emit(self, team: Team) -> None:
        *outer, length = self.output.sizes
        row = on_stack(length)
        for unit in loop(*team.share(math.prod(outer))):
            index, extent = unravel(unit, outer), self._new_extent()
            for start, lanes, value in self._values(team, index):
                (row + start).store(value, lanes)
                extent.add(value)
            step, zero = self._scales(team, *extent.bounds(), taps=1)
            self._store_scales(index, step, zero)
            factor = 1.0 / step
            for start, lanes in vectors(length, machine().lanes):
                self._store(index, start, lanes, fma((row + start).load(lanes), factor, zero + ROUNDER))

    def _new_extent(self) -> "_Range | _Length":
        return _Range() if self.output.dtype == torch.uint8 else _Length()

    def _values(self, team: Team, index: list[Operand]) -> Iterator[tuple[Operand, Lanes, Value]]:
        """The vectors of a row, rotated but not yet divided by the root of the rotation's width."""
        length, whole = self.output.sizes[-1], Lanes(machine().lanes)
        value_at = partial(evaluate, self.epilogue, team, computed=(), dim=-1)
        if self.rotation == 1:
            for start, lanes in vectors(length, whole.count):
                value = value_at([*index, start], lanes)
                yield start, lanes, value if lanes.mask is None else select(lanes.mask, value, 0.0)
            return
        for block in loop(0, length, self.rotation):
            starts = [block + offset for offset in range(0, self.rotation, whole.count)]
            mixed = _hadamard([value_at([*index, start], whole) for start in starts])
            yield from ((start, whole, value) for start, value in zip(starts, mixed, strict=True))

    def _scales(self, team: Team, first: Value, second: Value, taps: int) -> tuple[Value, Value]:
        """The step and the level of zero, from the two bounds of an extent."""
        if self.grid:
            return self._on_grid(team, first, second, self.grid)
        if self.output.dtype == torch.uint8:
            step = larger((first + second) * (1 / INT8_STEPS), torch.finfo().tiny)
            zero = math_function("ceil", first / step)
        else:
            length = math_function("sqrt", second)
            length = select(first < _SMALLEST_SQUARED, first * math.sqrt(self.output.sizes[-1]) + length, length)
            step = larger(length * (math.sqrt(taps) / LONGEST_ROW), first * (1 / LARGEST_INT16))
            step, zero = larger(step, torch.finfo().tiny), constant(0.0)
        with when(~(step < math.inf)):
            team.give_up()
        return step, zero

    def _on_grid(self, team: Team, first: Value, second: Value, step: float) -> tuple[Value, Value]:
        """It gives up on a row that is not finite, or that spans more than the 256 levels."""
        is_unsigned = self.output.dtype == torch.uint8
        with when(~(first + second * float(is_unsigned) < 255.5 * step)):
            team.give_up()
        return constant(step), math_function("floor", first / step + 0.5) if is_unsigned else constant(0.0)

    def _store_scales(self, index: list[Operand], step: Value, zero: Value) -> None:
        place = self.scales.at(*index)
        place[0], place[1] = step * (1 / math.sqrt(self.rotation)), -zero

    def _store(self, index: list[Operand], start: Operand, lanes: Lanes, rounded: Value) -> None:
        """`rounded` has each level in its lowest bits."""
        levels = rounded.cast("bitcast", INT32).cast("trunc", ELEMENTS[self.output.dtype])
        if self.pairing > 1:
            block = 2 * self.pairing
            order = [lane - lane % block + lane % block // 2 + lane % 2 * self.pairing for lane in range(lanes.count)]
            levels = shuffle(levels, None, order)
        self.output.at(*index, start).store(levels, lanes)


@dataclass(frozen=True)
class QuantizeImages(Quantize):
    """The same with one scale for each index of the first dimension, since a conv's windows span several pixels."""

    #: The workspace: [image, 2, part].
    bounds: View
    taps: int

    def emit(self, team: Team) -> None:
        images = self.output.sizes[0]
        for unit in loop(*team.share(images * IMAGE_PARTS)):
            extent = self._new_extent()
            for index in self._pixels(unit):
                for _, _, value in self._values(team, index):
                    extent.add(value)
                extent.end_row()
            for position, bound in enumerate(extent.bounds()):
                self.bounds.at(unit // IMAGE_PARTS, position, unit % IMAGE_PARTS)[0] = bound
        team.barrier()
        for unit in loop(*team.share(images * IMAGE_PARTS)):
            image = unit // IMAGE_PARTS
            first, second = (self.bounds.at(image, position).load(Lanes(IMAGE_PARTS)) for position in range(2))
            step, zero = self._scales(team, _largest(first), _largest(second), self.taps)
            with when((unit % IMAGE_PARTS).equals(0)):
                self._store_scales([image], step, zero)
            factor = 1.0 / step
            for index in self._pixels(unit):
                for start, lanes, value in self._values(team, index):
                    self._store(index, start, lanes, fma(value, factor, zero + ROUNDER))

    def _pixels(self, unit: Value) -> Iterator[list[Operand]]:
        space, part = self.output.sizes[1:-1], unit % IMAGE_PARTS
        count = math.prod(space)
        for pixel in loop(part * count // IMAGE_PARTS, (part + 1) * count // IMAGE_PARTS):
            yield [unit // IMAGE_PARTS, *unravel(pixel, space)]


def _largest(vector: Value) -> Value:
    return across_lanes(vector, larger)


def _infinite_for_nan(value: Value) -> Value:
    """A maximum would pass over a NaN."""
    result: Value = select(value.is_nan(), math.inf, value)
    return result


class _Range:
    """How far values reach below zero and above it. The second is infinite if one is not finite."""

    def __init__(self) -> None:
        self._low, self._high, self._poison = (Variable(constant(0.0, machine().lanes)) for _ in range(3))

    def add(self, value: Value) -> None:
        self._low.value, self._high.value = smaller(self._low.value, value), larger(self._high.value, value)
        self._poison.value += value * 0.0

    def end_row(self) -> None:
        pass

    def bounds(self) -> tuple[Value, Value]:
        return _largest(-self._low.value), _largest(_infinite_for_nan(self._high.value + self._poison.value))


class _Length:
    """The largest magnitude, and the largest sum of squares in a row. The second is infinite if one is not finite."""

    def __init__(self) -> None:
        self._peak, self._squares = (Variable(constant(0.0, machine().lanes)) for _ in range(2))
        self._longest = Variable(0.0)

    def add(self, value: Value) -> None:
        self._peak.value = larger(self._peak.value, abs(value))
        self._squares.value += value * value

    def end_row(self) -> None:
        total = across_lanes(self._squares.value, operator.add)
        self._longest.value = larger(self._longest.value, _infinite_for_nan(total))
        self._squares.value = 0.0

    def bounds(self) -> tuple[Value, Value]:
        self.end_row()
        return _largest(self._peak.value), self._longest.value


def _hadamard(block: list[Value]) -> list[Value]:
    """Sums and differences: first between the lanes of each vector, then between the vectors."""
    lanes = machine().lanes
    for distance in (1 << level for level in range(lanes.bit_length() - 1)):
        signs = select((lane_numbers(lanes) & distance).equals(0), 1.0, -1.0)
        partners = [lane ^ distance for lane in range(lanes)]
        block = [fma(vector, signs, shuffle(vector, None, partners)) for vector in block]
    for distance in (1 << level for level in range(len(block).bit_length() - 1)):
        partnered = [(block[at ^ distance], vector) for at, vector in enumerate(block)]
        block = [other - own if at & distance else own + other for at, (other, own) in enumerate(partnered)]
    return block
