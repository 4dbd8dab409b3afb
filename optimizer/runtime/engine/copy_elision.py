"""Drops a copy by having its source written in its destination in the first place, as for `cat` and padding."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from frostfold.runtime.engine.kernels.elementwise import Elementwise
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.lowering.builder import Step
from frostfold.runtime.engine.plan.expressions import Lookup
from frostfold.runtime.engine.plan.sizes import is_static
from frostfold.runtime.engine.plan.views import Buffer, Temporary, View
from frostfold.runtime.engine.templates import parts_of, views_of, with_all_views


class _Straddles(Exception):
    """A view runs across dimensions that are not adjacent in the destination."""


def without_copies(steps: Sequence[Step]) -> list[Step]:
    """Goes from the last copy to the first, so that a chain of copies ends up in its last destination."""
    kept = dict(enumerate(steps))
    users: dict[Buffer, set[int]] = defaultdict(set)
    for position, step in kept.items():
        for view in views_of(step.kernel):
            users[view.buffer].add(position)

    # A lookup reaches beyond the view of its first row.
    tables = {part.first_row.buffer for step in steps for part in parts_of(step.kernel) if isinstance(part, Lookup)}

    for position in reversed(range(len(steps))):
        copy = kept[position].kernel
        if (source := _movable_source(copy)) is None or source.buffer in tables:
            continue
        others = users[source.buffer].intersection(kept) - {position}
        move = partial(_moved, source=source, destination=copy.output)
        try:
            kept |= {at: Step(with_all_views(kept[at].kernel, move), kept[at].node) for at in others}
        except _Straddles:
            continue
        users[copy.output.buffer] |= others
        del kept[position]
    return list(kept.values())


def _movable_source(kernel: Kernel) -> View | None:
    """What the kernel copies, if that is a whole temporary whose rows would stay dense."""
    source, destination = kernel.epilogue, kernel.output
    if not isinstance(kernel, Elementwise) or not isinstance(source, View) or source.dtype != destination.dtype:
        return None
    if not isinstance(source.buffer, Temporary) or not isinstance(destination.buffer, Temporary):
        return None
    if not is_static(*source.sizes, *source.strides) or not source.covers_its_buffer():
        return None
    return source if source.rank and destination.strides[source.memory_order[-1]] == 1 else None


def _moved(view: View, source: View, destination: View) -> View:
    """The same elements, once those of the source lie in the destination."""
    if view.buffer is not source.buffer:
        return view
    if not is_static(view.offset, *view.sizes, *view.strides):
        raise _Straddles
    dims = [dim for dim in source.memory_order if source.sizes[dim] != 1]
    reached = {dim: view.offset // source.strides[dim] % source.sizes[dim] for dim in dims}
    shift = sum(index * destination.strides[dim] for dim, index in reached.items())
    strides = []
    for size, stride in zip(view.sizes, view.strides, strict=True):
        dim = next((dim for dim in dims if source.strides[dim] <= stride), None)
        if dim is None or size == 1:
            strides.append(0)
            continue
        step, rest = divmod(stride, source.strides[dim])
        reached[dim] += step * (size - 1)
        if rest or reached[dim] >= source.sizes[dim]:
            raise _Straddles
        strides.append(step * destination.strides[dim])
    return destination.restrided(view.sizes, strides, shift)
