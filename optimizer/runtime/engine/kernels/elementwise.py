"""A fused loop of elementwise ops. Copies, fills, changes of layout and lookups are the simplest cases."""

import math
from dataclasses import dataclass

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.transposition import Transposition
from frostfold.runtime.engine.native.language import Operand, ceil_div, loop, machine, smaller, unravel, vectors
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import Lookup, leaves, views_in
from frostfold.runtime.engine.plan.sizes import evaluate
from frostfold.runtime.engine.plan.views import merging

# Threads share long rows in pieces of this many elements.
_PIECE = 2048
# Rows this short fill too little of a vector, which then runs along the next dimension.
_SHORT_ROW = 4
# With fewer rows or columns, transposing whole squares would cost more than moving the elements one by one.
_SMALLEST_SQUARE = 8


@dataclass(frozen=True)
class Elementwise(Kernel):
    """Stores its epilogue, which has nothing else to go by."""

    label = "elementwise"

    def simplified(self) -> Kernel:
        order = self.output.memory_order
        kernel = self.with_epilogue_views(lambda view: view.permute(order))
        merged, rank = merging(kernel.epilogue_views, 0, len(order))
        kernel = kernel.with_epilogue_views(merged)
        sizes = list(map(evaluate, kernel.output.sizes))
        if rank > 1 and sizes[-1] <= _SHORT_ROW < sizes[-2]:
            return kernel.with_epilogue_views(lambda view: view.move(-1, -2))
        across = kernel._dimension_of_operands()
        if across is None:
            return kernel
        kernel = kernel.with_epilogue_views(lambda view: view.move(across, -2))
        return Transposition(kernel.output, kernel.epilogue)

    def _dimension_of_operands(self) -> int | None:
        """The one that all operands are dense along, if that is not the output's."""
        views, sizes = views_in(self.epilogue), list(map(evaluate, self.output.sizes))

        def is_dense(dim: int) -> bool:
            return all(view.strides[dim] in (0, 1) for view in views)

        has_lookup = any(isinstance(leaf, Lookup) for leaf in leaves(self.epilogue))
        if has_lookup or is_dense(-1) or self.output.strides[-1] != 1 or sizes[-1] < _SMALLEST_SQUARE:
            return None
        return next((dim for dim, size in enumerate(sizes[:-1]) if size >= _SMALLEST_SQUARE and is_dense(dim)), None)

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
