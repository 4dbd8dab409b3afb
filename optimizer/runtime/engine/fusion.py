"""Joins each elementwise kernel to the kernel that computes one of its operands, and drops unneeded kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from frostfold.runtime.engine.kernels.elementwise import Elementwise
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.quantize import Quantize
from frostfold.runtime.engine.lowering.builder import Step
from frostfold.runtime.engine.plan.expressions import (
    Expression,
    Lookup,
    leaves,
    rounded_to,
    size_of,
    views_in,
    with_leaves,
    with_views,
)
from frostfold.runtime.engine.plan.views import Buffer, Temporary, View
from frostfold.runtime.engine.templates import views_of

# A larger expression would spill registers, and be slow to compile.
_LARGEST_EXPRESSION = 64


class _Mismatch(Exception):
    """A view cannot follow another kernel's loops."""


def needed(steps: Sequence[Step], results: Iterable[Buffer]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if step.kernel.output.buffer in wanted:
            kept.append(step)
            wanted.update(view.buffer for view in views_of(step.kernel))
    return kept[::-1]


def drops_a_lookup(steps: Sequence[Step], kept: Sequence[Step]) -> bool:
    def count(steps: Sequence[Step]) -> int:
        return sum(isinstance(leaf, Lookup) for step in steps for leaf in leaves(step.kernel.epilogue))

    return count(kept) < count(steps)


def _read_by(kernel: Kernel) -> set[Buffer]:
    return {view.buffer for view in views_of(kernel)} - {kernel.output.buffer}


def fused(steps: Sequence[Step]) -> list[Step]:
    """Buffers are written once, so a kernel can always move down to its only reader."""
    readers = Counter(buffer for step in steps for buffer in _read_by(step.kernel))
    writers: dict[Buffer, list[int]] = defaultdict(list)
    placed: dict[int, Step] = {}

    def with_one_producer(step: Step) -> Step | None:
        operands = dict.fromkeys(view.buffer for view in views_in(step.kernel.epilogue))
        alone = [writers[each][0] for each in operands if readers[each] == 1 and len(writers[each]) == 1]
        # Other elementwise kernels first, since only one of the rest can be joined.
        for position in sorted(alone, key=lambda at: (not isinstance(placed[at].kernel, Elementwise), -at)):
            producer = placed[position]
            if joined := _joined(producer.kernel, step.kernel):
                readers.subtract(_read_by(producer.kernel) & _read_by(step.kernel))
                del placed[position]
                return Step(joined, producer.node)
        return None

    for position, step in enumerate(steps):
        while isinstance(step.kernel, (Elementwise, Quantize)) and (larger := with_one_producer(step)):
            step = larger
        placed[position] = step
        writers[step.kernel.output.buffer].append(position)
    return list(placed.values())


def _joined(producer: Kernel, reader: Kernel) -> Kernel | None:
    written = producer.output
    parts = list(leaves(reader.epilogue))
    lookups = [part for part in parts if isinstance(part, Lookup)]
    reads = [part for part in parts if isinstance(part, View) and part.buffer is written.buffer]
    if isinstance(reader, Quantize) and not _can_feed_rounding(producer):
        return None
    if not isinstance(written.buffer, Temporary) or len(set(reads)) != 1:
        return None
    if any(lookup.first_row.buffer is written.buffer for lookup in lookups):
        return None
    read = reads[0]
    if not (written.covers_its_buffer() and read.covers_its_buffer()):
        return None
    if size_of(reader.epilogue) + len(reads) * size_of(producer.epilogue) > _LARGEST_EXPRESSION:
        return None

    def substituted(expression: Expression, value: Expression) -> Expression:
        value = rounded_to(value, written.dtype)
        return with_leaves(
            expression, lambda leaf: value if isinstance(leaf, View) and leaf.buffer is written.buffer else leaf
        )

    try:
        if isinstance(producer, Elementwise):
            return replace(
                reader, epilogue=substituted(reader.epilogue, with_views(producer.epilogue, _following(written, read)))
            )
        moved = reader.with_epilogue_views(_following(read, written))
    except _Mismatch:
        return None
    if lookups or not _keeps_vectors(written, moved):
        return None
    return replace(producer, output=moved.output, epilogue=substituted(moved.epilogue, producer.epilogue))


def _can_feed_rounding(producer: Kernel) -> bool:
    """Rounding takes whole rows, in whole vectors."""
    return isinstance(producer, Elementwise) and not any(isinstance(leaf, Lookup) for leaf in leaves(producer.epilogue))


def _following(source: View, target: View) -> Callable[[View], View]:
    """Both cover one buffer. The result takes a view from the loops over the source to the loops over the target."""
    source_order, target_order = source.memory_order, target.memory_order
    sizes = [target.sizes[dim] for dim in target_order]
    back = [target_order.index(dim) for dim in range(target.rank)]

    def moved(view: View) -> View:
        reshaped = view.permute(source_order).reshape(sizes)
        if reshaped is None:
            raise _Mismatch
        return reshaped.permute(back)

    return moved


def _keeps_vectors(written: View, reader: Kernel) -> bool:
    """Whether the epilogue could still load and store whole vectors."""
    dims = [dim for dim in range(written.rank) if written.strides[dim] == 1 and written.sizes[dim] != 1]
    return all(view.strides[dim] in (0, 1) for view in reader.epilogue_views for dim in dims)
