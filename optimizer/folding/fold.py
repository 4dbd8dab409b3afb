"""Carries out a split: the constant nodes move to a graph of their own, and their results become weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from frostfold.analysis.effects import Effects, is_kept
from frostfold.common.weight_names import folded_name
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.partition import Split
from frostfold.graph import marks
from frostfold.graph.nodes import (
    ancestors,
    aten,
    byte_size,
    device_override,
    fake,
    inherit_origin,
    module_path,
    rank,
    results,
)
from frostfold.graph.program import Program
from frostfold.graph.tensors import dense_strides, with_strides

_DEEPEST_REPEATED = 32


@dataclass(frozen=True)
class Folded:
    """The main program, and the constant graph that computes the weights that it still lacks."""

    program: Program
    constant_graph: Graph
    sources: dict[Node, str]  # the constant graph's placeholders, with the names of the original weights
    folded_weights: list[Node]  # the program's placeholder for each result of the constant graph
    kept: dict[Node, str]  # the program's other weights, with the names that they had
    evaluator: Evaluator

    def producers_of_each(self) -> Iterator[list[Node]]:
        """For each folded weight, the nodes of the constant graph that make it."""
        return _producers_of_each(self.constant_graph)

    def values(self) -> Iterator[tuple[Node, torch.Tensor]]:
        for node, value in zip(self.folded_weights, self.evaluator.stream(results(self.constant_graph)), strict=True):
            yield node, with_strides(value, fake(node).stride())


def _producers_of_each(constant_graph: Graph) -> Iterator[list[Node]]:
    """A list stops at any other result that lies deep in the graph, so that a long chain is not listed many times."""
    depths: dict[Node, int] = {}
    for node in constant_graph.nodes:
        depths[node] = 1 + max(map(depths.__getitem__, node.all_input_nodes), default=0)
    deep = {result for result in results(constant_graph) if depths[result] > _DEEPEST_REPEATED}
    for result in results(constant_graph):
        yield [*ancestors(result.all_input_nodes, lambda node: [] if node in deep else node.all_input_nodes), result]


def fold(program: Program, effects: Effects, split: Split, evaluator: Evaluator) -> Folded:
    """Edits `program`, and computes nothing yet."""
    names = program.weights
    constant_graph, copies = Graph(), dict[Node, Node]()
    used = set(ancestors(split.folded))
    for node in (*(weight for weight in names if weight in used), *split.constant):
        copies[node] = constant_graph.node_copy(node, copies.__getitem__)
        if program.weights_may_change and (bound := marks.MAGNITUDE_BOUND.get(node)):
            _add_check(program, copies[node], *bound)
    constant_graph.output(tuple(copies[node] for node in split.folded))
    sources = {copies[node]: name for node, name in names.items() if node in copies}
    tensors = {copies[node]: tensor for node, tensor in program.tensors.items() if node in copies}
    constant_evaluator = Evaluator(tensors, evaluator.device)
    constant_evaluator.remembered = {
        copies[node]: value for node, value in evaluator.remembered.items() if node in copies
    }

    # A new name must be neither that of a weight nor that of a module around one.
    paths = (name.split(".") for name in names.values())
    taken = Counter({".".join(parts[:end]) for parts in paths for end in range(len(parts) + 1)})
    after_buffers = program.after_buffers()
    folded_weights = [
        _store(program, node, _readable_name(producers, sources, taken), after_buffers, fresh=node in split.fresh)
        for node, producers in zip(split.folded, _producers_of_each(constant_graph), strict=True)
    ]
    for node in reversed(program.graph.nodes):
        if node in copies and node.op != "placeholder" and not node.users:
            program.graph.erase_node(node)
    for node in names:
        if not node.users and not is_kept(node) and node not in effects.volatile:
            program.remove_weight(node)
    kept = {node: name for node, name in names.items() if node in program.inputs}
    return Folded(program, constant_graph, sources, folded_weights, kept, constant_evaluator)


def _add_check(program: Program, node: Node, limit: float, reason: str) -> None:
    """Make the constant graph raise for weights that a rewrite would have been refused for."""
    message = f"These weights cannot be folded at {module_path(node) or node.name}: {reason}"
    steps = [(aten.abs.default,), (aten.max.default,), (aten.le.Scalar, limit), (aten._assert_async.msg, message)]
    for op, *rest in steps:
        node = node.graph.call_function(op, (node, *rest))
        node.meta["val"] = None if op is aten._assert_async.msg else program.fakes.infer(op, node.args, {})


def _store(program: Program, node: Node, name: str, position: Node, *, fresh: bool) -> Node:
    value = fake(node)
    stored = program.fakes.tensor(value, value.shape, dense_strides(value.shape, value.stride()))
    weight = replacement = program.add_buffer(name, stored, before=position)
    if device := device_override(node):
        marks.DEVICE_OVERRIDE.set(weight, device)
    if fresh:
        with program.graph.inserting_before(node):
            replacement = program.graph.call_function(aten.clone.default, (weight,))
        replacement.meta["val"] = stored
        inherit_origin(replacement, node)
    node.replace_all_uses_with(replacement)
    return weight


def _readable_name(producers: list[Node], sources: dict[Node, str], taken: Counter[str]) -> str:
    """After the weight that it most resembles. Never that weight's own name, which a checkpoint would overwrite."""
    node, weights = producers[-1], [source for source in producers if source in sources]

    def resemblance(weight: Node) -> tuple[bool, bool, int]:
        is_bias = sources[weight].endswith("bias") and rank(node) == 1
        return fake(weight).shape == fake(node).shape, is_bias, byte_size(weight) if rank(node) > 1 else 0

    stem = sources[max(weights, key=resemblance)] if weights else node.name
    name = first = folded_name(stem)
    while name in taken:
        taken[first] += 1
        name = f"{first}_{taken[first]}"
    taken[name] = 1
    return name
