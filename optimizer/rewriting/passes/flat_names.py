"""Gives weights names that are quick to look up."""

from dataclasses import replace

from torch.fx import Node

from frostfold.analysis.effects import is_kept
from frostfold.graph.program import Program


def flatten_names(program: Program, state: set[Node]) -> None:
    """Stock torch walks a weight's dotted name on every call, which is a tenth of a small model's time."""
    movable = {node: name for node, name in program.weights.items() if node not in state and not is_kept(node)}
    taken = {name.partition(".")[0] for name in program.weights.values()}
    for node, name in movable.items():
        if (flat := name.replace(".", "_")) not in taken:
            taken.add(flat)
            program.inputs[node] = replace(program.inputs[node], target=flat)
