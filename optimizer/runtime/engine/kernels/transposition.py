"""Elementwise work whose operands lie across its output, as when a layout changes. It goes in squares of vectors."""

import math
from dataclasses import dataclass

from frostfold.runtime.engine.kernels.kernel import Kernel, evaluate, narrowed
from frostfold.runtime.engine.native.language import (
    Lanes,
    Pointer,
    ceil_div,
    loop,
    machine,
    on_stack,
    shuffle,
    smaller,
    unravel,
)
from frostfold.runtime.engine.native.threads import Team


@dataclass(frozen=True)
class Transposition(Kernel):
    """The output is dense along its last dimension, and the epilogue's views along the one before."""

    label = "elementwise"

    def emit(self, team: Team) -> None:
        *outer, rows, columns = self.output.sizes
        side = machine().lanes
        square, grid = on_stack(side * side), [*outer, ceil_div(rows, side), ceil_div(columns, side)]
        for unit in loop(*team.share(math.prod(grid))):
            *index, row_block, column_block = unravel(unit, grid)
            top, left = row_block * side, column_block * side
            down, across = (
                Lanes(side) if isinstance(size, int) and size % side == 0 else Lanes.first(size - start, side)
                for size, start in ((rows, top), (columns, left))
            )
            for column in loop(0, side):  # a ragged square repeats its last column
                position = [*index, top, smaller(left + column, columns - 1)]
                (square + column * side).store(evaluate(self.epilogue, team, position, down, (), -2), Lanes(side))
            transpose(square, Lanes(side))
            for row in loop(0, smaller(rows - top, side)):
                value = narrowed((square + row * side).load(Lanes(side)), self.output.dtype)
                self.output.at(*index, top + row, left).store(value, across)


def transpose(square: Pointer, lanes: Lanes) -> None:
    """In place. Each round interleaves the upper half of the rows with the lower."""
    count, half = lanes.count, lanes.count // 2
    rows = [(square + row * count).load(lanes) for row in range(count)]
    zips = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + half], order) for row in range(half) for order in zips]
    for position, row in enumerate(rows):
        (square + position * count).store(row, lanes)
