"""Sums and extremes along some dimensions, and what is computed from them: norms, softmax and pooling."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from frostfold.runtime.engine.kernels.functions import maximum, minimum
from frostfold.runtime.engine.kernels.kernel import Kernel, evaluate
from frostfold.runtime.engine.native.language import (
    DOUBLE,
    FLOAT,
    Lanes,
    Operand,
    Value,
    Variable,
    across_lanes,
    ceil_div,
    constant,
    loop,
    machine,
    select,
    splat,
    unravel,
    vectors,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import Expression, views_in, with_views
from frostfold.runtime.engine.plan.views import Sizes, View, merging

# Each reduction's operation, and the value that it starts from.
_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, 0.0),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
# With more terms than this in one lane, a sum in fp32 would round more than torch's cascade of sums does.
_LONGEST_FP32_SUM = 256


@dataclass(frozen=True)
class Reduce(Kernel):
    """Runs its passes over the last dimensions of a space, one after the other, for each index of the first ones.

    A pass is a reduction's name and its term, which reads the earlier passes' results as `Computed`. So does the
    epilogue. The output spans either the whole space, or only the first `kept` dimensions.
    """

    passes: tuple[tuple[str, Expression], ...]
    kept: int
    #: Whether vectors run along the last kept dimension, as for channels-last, rather than along the last reduced one.
    is_across: bool = False
    label = "reduction"

    @property
    def _term_views(self) -> list[View]:
        return [view for _, term in self.passes for view in views_in(term)]

    @property
    def activations(self) -> list[View]:
        return [self._term_views[0], self.output]

    @property
    def _space(self) -> Sizes:
        return self._term_views[0].sizes

    def _changed(self, change: Callable[[View], View], *, output_too: bool) -> Self:
        kernel = replace(self, passes=tuple((name, with_views(term, change)) for name, term in self.passes))
        return kernel.with_epilogue_views(change) if output_too else kernel

    def simplified(self) -> Self:
        rank, spans_all = len(self._space), self.output.rank > self.kept
        views = self._term_views + (self.epilogue_views if spans_all else [])
        kernel = self._changed(merging(views, self.kept, rank)[0], output_too=spans_all)
        merged, kept = merging(kernel._term_views + kernel.epilogue_views, 0, self.kept)
        kernel = kernel._changed(merged, output_too=True)
        first = kernel._term_views[0]
        return replace(kernel, kept=kept, is_across=first.strides[-1] != 1 and first.strides[kept - 1] == 1)

    def emit(self, team: Team) -> None:
        outer = self._space[: self.kept]
        if not self.is_across:
            for unit in loop(*team.share(math.prod(outer))):
                self._emit_one(team, unravel(unit, outer), None)
            return
        width = self._width(outer[-1])
        groups = ceil_div(outer[-1], width)
        for unit in loop(*team.share(math.prod(outer[:-1]) * groups)):
            start = unit % groups * width
            is_even = isinstance(outer[-1], int) and outer[-1] % width == 0
            lanes = Lanes(width) if is_even else Lanes.first(outer[-1] - start, width)
            self._emit_one(team, [*unravel(unit // groups, outer[:-1]), start], lanes)

    @staticmethod
    def _width(size: Operand) -> int:
        """Several registers where they fit evenly, since one chain of additions would wait on itself."""
        lanes = machine().lanes
        fitting = (width for width in (4 * lanes, 2 * lanes) if isinstance(size, int) and size % width == 0)
        return next(fitting, lanes)

    def _emit_one(self, team: Team, outer: list[Operand], across: Lanes | None) -> None:
        inner = self._space[self.kept :]
        dim, width = (self.kept - 1, across.count) if across else (-1, self._width(inner[-1]))

        def sweep() -> Iterator[tuple[list[Operand], Lanes]]:
            for index in _nested(inner if across else inner[:-1]):
                if across:
                    yield [*outer, *index], across
                else:
                    yield from (([*outer, *index, start], lanes) for start, lanes in vectors(inner[-1], width))

        terms = math.prod(inner) // (1 if across else width)
        results: list[Value] = []
        for name, term in self.passes:
            combine, initial = _REDUCTIONS[name]
            is_wide = name == "sum" and not (isinstance(terms, int) and terms <= _LONGEST_FP32_SUM)
            total = Variable(constant(initial, width, DOUBLE if is_wide else FLOAT))
            for index, lanes in sweep():
                value = evaluate(term, team, index, lanes, results, dim)
                if lanes.mask is not None and not across:
                    value = select(lanes.mask, value, initial)
                total.value = combine(total.value, value.cast("fpext", DOUBLE) if is_wide else value)
            result = total.value if across else splat(across_lanes(total.value, combine), width)
            results.append(result.cast("fptrunc", FLOAT) if is_wide else result)

        if self.output.rank > self.kept:
            for index, lanes in sweep():
                self.finish(team, index, lanes, *results, dim=dim)
        elif across:
            self.finish(team, outer, across, *results)
        else:
            self.finish(team, outer, Lanes(1), *(splat(across_lanes(each, lambda a, _: a), 1) for each in results))


def _nested(sizes: Sequence[Operand]) -> Iterator[list[Operand]]:
    if not sizes:
        yield []
        return
    for position in loop(0, sizes[0]):
        yield from ([position, *rest] for rest in _nested(sizes[1:]))
