"""A region's kernels, compiled, and the table of calls that runs them at one set of sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from frostfold.common.sizes import MIB
from frostfold.runtime.engine import memory
from frostfold.runtime.engine.kernels.elementwise import Elementwise
from frostfold.runtime.engine.kernels.product import Product
from frostfold.runtime.engine.lowering.builder import Step
from frostfold.runtime.engine.native.machine import Machine
from frostfold.runtime.engine.native.threads import ROW_HEADER
from frostfold.runtime.engine.plan.expressions import Literal, Lookup
from frostfold.runtime.engine.plan.size_vector import SizeVector
from frostfold.runtime.engine.plan.sizes import Polynomial, Size, evaluate, is_static
from frostfold.runtime.engine.plan.views import Buffer, Constant, Temporary, View
from frostfold.runtime.engine.templates import Address, Call, compiled, parts_of, views_of

# A call's bases are zero, for constants, then the arena, then the tensors that it takes and returns.
_ABSOLUTE, _ARENA, _FIRST_EXTERNAL = range(3)
# Less work than this is done before a second thread would have started. A multiplication counts as 1/16 element.
_LEAST_SHARED_WORK = 20_000
_LARGEST_CACHED = 48 * MIB
_MOST_PLACEMENTS = 256


@dataclass(frozen=True)
class Table:
    rows: NDArray[np.int64]
    arena_bytes: int
    is_worth_sharing: bool

    @cached_property
    def address(self) -> int:
        return int(self.rows.ctypes.data)


class Schedule:
    """`externals` are the buffers that each call supplies, in order."""

    def __init__(
        self, steps: Sequence[Step], externals: Sequence[Buffer], conditions: Sequence[Size], machine: Machine
    ) -> None:
        self.steps = _looking_ahead([Step(step.kernel.simplified(), step.node) for step in steps])
        self._bases = {buffer: position for position, buffer in enumerate(externals, _FIRST_EXTERNAL)}
        self._lifetimes: dict[Buffer, tuple[int, int]] = {}
        self._work: list[Size] = []
        #: Sizes that must not be negative: for the lowerings to hold, and kernels to have work and stay in bounds.
        self.bounds: set[Size] = set(conditions)
        #: Those that kernels take as plain numbers.
        self.counts: set[Size] = set()
        self.constants: dict[Constant, None] = {}
        self._phases = _phases(self.steps)
        for phase, step in zip(self._phases, self.steps, strict=True):
            self._note(phase, step)
        self._machine = machine

    def _note(self, phase: int, step: Step) -> None:
        kernel = step.kernel
        is_fill = isinstance(kernel, Elementwise) and isinstance(kernel.epilogue, Literal)
        for part in parts_of(kernel):
            if isinstance(part, Lookup):
                self._note_view(_last_row(part), is_fill)
            elif isinstance(part, Polynomial):
                self.counts.add(part)
            elif isinstance(part, View):
                self._note_view(part, is_fill)
                if isinstance(part.buffer, Temporary):
                    first, _ = self._lifetimes.get(part.buffer, (phase, phase))
                    self._lifetimes[part.buffer] = first, phase
                elif isinstance(part.buffer, Constant):
                    self.constants[part.buffer] = None
        self._work += [kernel.output.count * 16, kernel.flops]

    def _note_view(self, view: View, may_be_empty: bool) -> None:
        spare_sizes = view.sizes if may_be_empty else (size - 1 for size in view.sizes)
        self.bounds.update((view.offset, view.buffer.count - 1 - view.last_offset, *spare_sizes, *view.strides))

    @property
    def is_in_bounds(self) -> bool:
        """As far as static sizes tell."""
        return all(bound >= 0 for bound in self.bounds if is_static(bound))

    @cached_property
    def calls(self) -> list[Call]:
        """Reading this compiles the kernels."""
        return [compiled(step.kernel, self._machine) for step in self.steps]

    def table(self, symbols: Mapping[str, int], constants: NDArray[np.int64]) -> Table | None:
        """`constants` gives their addresses, in order. None if a kernel would have no work, or leave its buffers."""
        sizes, parts, buffer_numbers = self._template
        values = sizes.at(symbols)
        bounds, work, temporaries, rows = (values[part] for part in parts)
        if bounds.min() < 0:
            return None
        offsets, arena_bytes = self._placed((memory.with_room(temporaries) if symbols else temporaries).tobytes())
        starts = np.concatenate([[0], offsets, constants])
        return Table(rows + starts.take(buffer_numbers), arena_bytes, work.sum(dtype=float) / 16 >= _LEAST_SHARED_WORK)

    @cached_property
    def _template(self) -> tuple[SizeVector, list[slice], NDArray[np.intp]]:
        """All sizes that a table needs, where each kind lies among them, and the buffer that each slot counts from."""
        numbers = {buffer: number for number, buffer in enumerate([*self._lifetimes, *self.constants], 1)}
        bases = self._bases | dict.fromkeys(self._lifetimes, _ARENA) | dict.fromkeys(self.constants, _ABSOLUTE)
        rows: list[tuple[Size, int]] = []
        waits = [phase != following for phase, following in pairwise([*self._phases, self._phases[-1]])]
        for call, must_wait in zip(self.calls, waits, strict=True):
            slots: list[tuple[Size, int]] = []
            for argument in call.arguments:
                if isinstance(argument, Address):
                    buffer = argument.buffer
                    slots += [(bases[buffer], 0), (argument.offset * buffer.dtype.itemsize, numbers.get(buffer, 0))]
                else:
                    slots.append((argument, 0))
            rows += [(call.function, 0), (ROW_HEADER + len(slots), 0), (int(must_wait), 0), *slots]
        temporaries = [buffer.count * buffer.dtype.itemsize for buffer in self._lifetimes]
        kinds = [list(self.bounds), self._work, temporaries, [size for size, _ in rows]]
        parts = [slice(*span) for span in pairwise(accumulate(map(len, kinds), initial=0))]
        return SizeVector(size for kind in kinds for size in kind), parts, np.array([number for _, number in rows])

    @cached_property
    def _placed(self) -> Callable[[bytes], tuple[NDArray[np.int64], int]]:
        """From the sizes of the temporaries to their offsets and the size of the arena."""
        spans = list(self._lifetimes.values())

        @lru_cache(_MOST_PLACEMENTS)
        def placed(sizes: bytes) -> tuple[NDArray[np.int64], int]:
            pairs = zip(spans, np.frombuffer(sizes, np.int64).tolist(), strict=True)
            offsets, total = memory.place([(*span, size) for span, size in pairs])
            return np.array(offsets, dtype=np.int64), total

        return placed


def _looking_ahead(steps: list[Step]) -> list[Step]:
    """Tells each product that streams its weights where the next one's are, and whether any cache could hold all."""
    upcoming, told = None, []
    streams = sum(evaluate(step.kernel.weight_bytes) for step in steps) > _LARGEST_CACHED
    for step in reversed(steps):
        if isinstance(step.kernel, Product) and (panels := step.kernel.streamed_panels):
            kernel = replace(step.kernel, upcoming=upcoming, tile=replace(step.kernel.tile, streams=streams))
            step, upcoming = Step(kernel, step.node), panels
        told.append(step)
    return told[::-1]


def _phases(steps: Sequence[Step]) -> list[int]:
    """No kernel reads what another of its phase writes, so threads wait for each other only between phases."""
    phases, phase = [], 0
    written: set[Buffer] = set()
    for step in steps:
        output = step.kernel.output
        if any(view.buffer in written for view in views_of(step.kernel) if view is not output):
            phase, written = phase + 1, set()
        written.add(output.buffer)
        phases.append(phase)
    return phases


def _last_row(lookup: Lookup) -> View:
    last = lookup.rows - 1
    shift = last * lookup.row_stride
    if lookup.block_rows > 1:
        shift = last // lookup.block_rows * lookup.block_stride + last % lookup.block_rows * lookup.row_stride
    return lookup.first_row.restrided(lookup.first_row.sizes, lookup.first_row.strides, shift)
