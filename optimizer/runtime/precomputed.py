"""The provider for constants that a file does not store, since they would have made it too large."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.common.sizes import MIB
from frostfold.graph.nodes import ancestors, byte_size, is_tensor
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
        constants, available = Constants(program, Effects(program)), {*free, *program.tensors}
        room = max(_ALLOWANCE, _SHARE_OF_WEIGHTS * sum(map(byte_size, program.tensors)))
        chosen = []
        for node in (node for node in free if node in constants and _is_worth_holding(node, constants)):
            if byte_size(node) <= room and available.issuperset(ancestors([node])):
                chosen.append(node)
                room -= byte_size(node)
        nodes = [node for node in ancestors(chosen) if node.op != "placeholder"]
        first = next(node for node in program.graph.nodes if node.op != "placeholder" and node not in nodes)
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


def _is_worth_holding(node: Node, constants: Constants) -> bool:
    """Whether it takes work, and the main graph reads it or a view of it."""
    if not is_tensor(node) or ops.aliased_inputs(node):
        return False
    views = ancestors([node], lambda view: [user for user in view.users if view in ops.aliased_inputs(user)])
    return any(user not in constants for view in views for user in view.users)
