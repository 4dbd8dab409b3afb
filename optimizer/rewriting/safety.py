"""The checks that every rewrite passes, whichever rule proposed it."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants
from frostfold.analysis.steps import step_after
from frostfold.folding.partition import free_base, is_free_view
from frostfold.graph import marks
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import ancestors, aten, byte_size, dtype, fake, is_tensor, results, shape
from frostfold.report.advice import NO_CURE, NOT_RETURNED
from frostfold.rewriting.rule import Refusal
from frostfold.rewriting.snapshots import kind_of


def require_same_type(old: Node, new: Node) -> None:
    if is_tensor(old) and is_tensor(new):
        same = (shape(old), dtype(old), fake(old).device) == (shape(new), dtype(new), fake(new).device)
    else:
        same = argument_key(fake(old)) == argument_key(fake(new))
    if not same:
        raise Refusal("the result would have another shape or dtype", NO_CURE)


def require_no_step_after(old: Node, constants: Constants) -> None:
    """For a rewrite that rounds differently."""
    if step := step_after(old, constants):
        raise Refusal(
            f"other rounding here could move the result of the {kind_of(step)} after it by a whole step",
            "It would go if that step were taken outside the exported program.",
        )


def require_same_sharing(old: Node, new: Node, returned: set[Node], constants: Constants, *, alone: bool) -> None:
    """The caller may edit an output, so it must share storage with just what it shared storage with before."""
    if old not in returned or ops.view_base(old) is ops.view_base(new):
        return

    def outputs_reached(values: Collection[Node]) -> set[Node]:
        def views(node: Node) -> list[Node]:
            return [user for user in node.users if user in returned and node in ops.aliased_inputs(user)]

        return set(ancestors(values, views)).intersection(results(old.graph))

    storage = ops.storage_of(old, new)
    outlives_the_call = any(node.op == "placeholder" or node in constants for node in storage)
    if not alone or outlives_the_call or outputs_reached(storage) != outputs_reached([old]):
        raise Refusal(
            "the result is returned, and must keep its own storage",
            NOT_RETURNED,
        )


def new_constants(staged: Collection[Node], constants: Constants) -> set[Node]:
    """The values that the main graph would need stored, and that do not exist yet."""
    read = (source for node in staged if node not in constants for source in node.all_input_nodes)
    bases = {free_base(source) for source in read if source in constants and is_tensor(source)}
    return bases.intersection(staged)


def growth(
    replaced: Collection[Node], staged: Collection[Node], constants: Constants, costs: Mapping[Node, int]
) -> int:
    """The bytes of the new constants, less those of the constants that only the replaced nodes read."""
    made = new_constants(staged, constants)
    if not made:
        return 0
    gone, released = set(replaced), set()
    lost: Counter[Node] = Counter()
    leaving = list(replaced)
    while leaving:
        reader = leaving.pop()
        for source in reader.all_input_nodes:
            if ops.reads_only_metadata(reader, source):
                continue
            lost[source] += 1
            if source in constants:
                released.add(free_base(source))
            elif lost[source] == len(ops.readers(source)) and source not in gone:
                gone.add(source)
                leaving.append(source)

    def is_still_read(base: Node) -> bool:
        views = ancestors(
            [base], lambda node: [user for user in node.users if user in constants and is_free_view(user)]
        )
        # A layer on a constant input needs its weight too, unless its result has room to be stored.
        readers = (user for view in views for user in view.users if user not in gone)
        return any(user not in constants or (user.target is aten.linear.default and user.users) for user in readers)

    def saving(base: Node) -> int:
        if marks.MUST_STORE.is_on(base):
            return byte_size(base)
        # A value that is computed from shared weights would not have been stored in the first place.
        weights = (node for node in ancestors([base]) if node in costs and not is_still_read(node))
        return min(sum(costs[weight] for weight in weights), byte_size(base))

    return sum(map(byte_size, made)) - sum(
        saving(base) for base in released if is_tensor(base) and not is_still_read(base)
    )
