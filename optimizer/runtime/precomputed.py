"""The provider for constants that a file does not store: those that are too large, or that are built by writes."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants, Reason
from frostfold.analysis.effects import Effects, aliases
from frostfold.common.sizes import MIB
from frostfold.graph.nodes import ancestors, byte_size, fake, is_tensor, symbols
from frostfold.graph.program import Program
from frostfold.runtime.codegen import run_in_torch
from frostfold.runtime.provider import Compiled, Region

# Together they may take this much memory, or this share of the weights' if that is more.
_ALLOWANCE, _SHARE_OF_WEIGHTS = 16 * MIB, 0.25


class Precomputed:
    """Computes them once, when the program is loaded and whenever their weights are replaced."""

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        if program.device != "cpu" or program.weights_may_change or not _may_have_constants(program, free):
            return []
        effects = Effects(program)
        known = _same_on_every_call(program, effects, set(free))
        room = max(_ALLOWANCE, _SHARE_OF_WEIGHTS * sum(map(byte_size, program.tensors)))
        chosen = []
        for node in (node for node in free if node in known and is_tensor(node) and not known.issuperset(node.users)):
            bases = [base for base in ops.storage_of(node) if is_tensor(base)]
            size = max(map(byte_size, bases))
            if size <= room and not any(base.op == "placeholder" for base in bases):
                chosen.append(node)
                room -= size

        def needs(node: Node) -> list[Node]:
            """A value that is written comes with all that writes or reads it meanwhile."""
            return [*node.all_input_nodes, *(known.intersection(node.users) if node in effects.volatile else ())]

        needed = set(ancestors(chosen, needs))
        nodes = [node for node in free if node in needed]
        first = next(node for node in program.graph.nodes if node.op != "placeholder" and node not in needed)
        for node in nodes:
            first.prepend(node)
        return [nodes] if nodes else []

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        values = run_in_torch(region)(weights)()
        return lambda: values


def _may_have_constants(program: Program, free: Sequence[Node]) -> bool:
    """Most files have none, and are spared the full analysis."""
    from_weights = set(program.tensors)
    for node in free:
        if from_weights.issuperset(node.all_input_nodes):
            if not ops.aliased_inputs(node):
                return True
            from_weights.add(node)
    return False


def _same_on_every_call(program: Program, effects: Effects, free: Collection[Node]) -> set[Node]:
    """The constants, and the tensors that are filled in from constants before anything else reads them."""
    constants, position = Constants(program, effects), {node: at for at, node in enumerate(program.graph.nodes)}
    refused: set[Node] = set()

    def is_plain_step(node: Node) -> bool:
        is_odd = ops.is_opaque(node) or ops.is_random(node) or ops.is_check(node) or ops.reads_storage(node)
        is_fixed = not symbols(fake(node)) and node not in effects.returned and node not in effects.under_mode
        return constants.reasons[node] is Reason.MUTATED and is_fixed and not is_odd

    def is_complete(value: Node, known: set[Node]) -> bool:
        views = set(aliases([value]))
        users = {user for view in views for user in view.users}
        writers = {user for user in users if not views.isdisjoint(ops.written_inputs(user))}
        last_write = max(map(position.__getitem__, writers), default=0)
        is_private = views.isdisjoint(effects.returned) and not any(map(ops.is_opaque, users))
        return is_private and all(position[user] > last_write for user in users - known)

    while True:
        known = {node for node in program.tensors if node in constants}
        for node in (node for node in position if node in free and node not in refused):
            if known.issuperset(node.all_input_nodes) and (node in constants or is_plain_step(node)):
                known.add(node)
        incomplete = {node for node in known & effects.volatile if not is_complete(node, known)}
        if not incomplete:
            return known
        refused |= incomplete
