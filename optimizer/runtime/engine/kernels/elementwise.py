"""A fused loop of elementwise ops. Copies, fills, changes of layout and lookups are the simplest cases."""

import math
from dataclasses import dataclass
from typing import Self

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.native.language import Operand, ceil_div, loop, machine, smaller, unravel, vectors
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import Lookup, leaves
from frostfold.runtime.engine.plan.sizes import evaluate
from frostfold.runtime.engine.plan.views import merging

# Threads share long rows in pieces of this many elements.
_PIECE = 2048
# Rows this short fill too little of a vector, which then runs along the next dimension.
_SHORT_ROW = 4


@dataclass(frozen=True)
class Elementwise(Kernel):
    """Stores its epilogue, which has nothing else to go by."""

    label = "elementwise"

    def simplified(self) -> Self:
        order = self.output.memory_order
        kernel = self.with_epilogue_views(lambda view: view.permute(order))
        merged, rank = merging(kernel.epilogue_views, 0, len(order))
        kernel = kernel.with_epilogue_views(merged)
        sizes = list(map(evaluate, kernel.output.sizes))
        if rank > 1 and sizes[-1] <= _SHORT_ROW < sizes[-2]:
            return kernel.with_epilogue_views(lambda view: view.move(-1, -2))
        return kernel

    def emit(self, team: Team) -> None:
        *outer, length = self.output.sizes
        is_one_piece = isinstance(length, int) and length <= _PIECE
        pieces: Operand = 1 if is_one_piece else ceil_div(length, _PIECE)
        for unit in loop(*team.share(math.prod(outer) * pieces)):
            index = unravel(unit // pieces, outer)
            start = 0 if is_one_piece else unit % pieces * _PIECE
            extent = length if is_one_piece else smaller(length - start, _PIECE)
            for column, lanes in vectors(extent, self._width()):
                self.finish(team, [*index, start + column], lanes)

    def _width(self) -> int:
        """Where each element of a row has an index of its own, they go one by one."""
        steps = (leaf.index.strides[-1] for leaf in leaves(self.epilogue) if isinstance(leaf, Lookup))
        return machine().lanes if all(isinstance(step, int) and step == 0 for step in steps) else 1
