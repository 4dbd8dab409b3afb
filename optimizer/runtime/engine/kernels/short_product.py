"""Products whose sums are so short that calling the tile, and passing its sums through memory, would cost too much."""

import math
from dataclasses import dataclass

from frostfold.runtime.engine.kernels.product import Product
from frostfold.runtime.engine.kernels.tile import ROWS, Tile
from frostfold.runtime.engine.native.language import Lanes, Operand, Variable, ceil_div, loop, machine, smaller, unravel
from frostfold.runtime.engine.native.threads import Team


@dataclass(frozen=True)
class ShortProduct(Product):
    """Holds its own copy of the tile, and finishes the sums in their registers. All panels must fit in cache."""

    tile: None = None

    def emit(self, team: Team) -> None:
        batch_sizes, row_sizes = self.output.sizes[: self._batch_rank], self.output.sizes[self._batch_rank : -1]
        rows, columns = math.prod(row_sizes), self.output.sizes[-1]
        tiles = ceil_div(rows, ROWS)
        for unit in loop(*team.share(math.prod(batch_sizes) * tiles)):
            batch, first_row = unravel(unit // tiles, batch_sizes), unit % tiles * ROWS
            # A ragged tile computes its last row several times.
            indices = [[*batch, *unravel(smaller(first_row + row, rows - 1), row_sizes)] for row in range(ROWS)]
            whole_panels, rest = divmod(columns, self._width)
            for panel in loop(0, whole_panels):
                self._emit_tile(team, indices, panel, self._width)
            if rest:
                self._emit_tile(team, indices, whole_panels, rest)

    def _emit_tile(self, team: Team, indices: list[list[Operand]], panel: Operand, columns: int) -> None:
        lanes, (*taps, depth) = machine().lanes, self._sum_sizes
        tile = Tile(ceil_div(columns, lanes), self.panels.dtype, self.source.dtype)
        sums = tile.zeros(ROWS)
        weights = Variable(self.panels.at(*indices[0][: self._batch_rank], panel).address())
        for tap in loop(0, math.prod(taps)):
            rows = [self.source.at(*index, *unravel(tap, taps)) for index in indices]
            tile.add_products(sums, rows, weights, self.panels.strides[-2], steps=depth)
        for index, row in zip(indices, sums, strict=True):
            for start, total in zip(range(0, columns, lanes), row, strict=True):
                present = Lanes(lanes) if columns - start >= lanes else Lanes.first(columns - start, lanes)
                self.finish(team, [*index, panel * self._width + start], present, tile.in_fp32(total))
