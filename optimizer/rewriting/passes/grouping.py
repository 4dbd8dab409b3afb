"""Gathers the nodes that a predicate accepts into maximal groups, each a subgraph that is tagged with a kind.

torch.fx's own partitioner keeps every node's set of descendants, joins unrelated nodes, and knows nothing of writes.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.fx import Node

from frostfold.analysis.effects import Effects
from frostfold.common.options import as_tuple
from frostfold.graph.nodes import SYMBOLIC_SCALARS, ancestors, fake, is_getitem, operand, placeholders
from frostfold.graph.program import Program
from frostfold.graph.subgraphs import outline
from frostfold.inspection.op_names import resolve_op
from frostfold.inspection.spellings import family
from frostfold.rewriting.snapshots import kind_of

Predicate = Callable[[Node], bool]


def accepting(names: Collection[str]) -> Predicate:
    """A predicate for ops by name, in any of their spellings."""
    chosen = {resolve_op(name, ()) for name in as_tuple(names)}
    return lambda node: not chosen.isdisjoint((kind_of(node), family(kind_of(node))))


def group(program: Program, is_fusable: Predicate, kind: str) -> None:
    """Only stable nodes join a group, so none holds or crosses a write, and random ops keep their order."""
    graph, effects = program.graph, Effects(program)
    nodes = list(graph.nodes)
    groups: dict[Node, list[Node]] = {}
    for node in filter(effects.is_stable, nodes):
        if is_getitem(node):
            if operand(node) in groups:
                groups[node] = groups[operand(node)]
                groups[node].append(node)
        elif not isinstance(fake(node), SYMBOLIC_SCALARS) and _has_stable_items(node, effects) and is_fusable(node):
            groups[node] = [node]
    ordered = [node for node in nodes if node.op == "call_function" and not effects.is_stable(node)]
    # Each of those must still run after the one before it.
    previous = {later: earlier for earlier, later in pairwise(ordered)}

    def inputs(node: Node) -> Iterable[Node]:
        """A group needs all that any of its members needs."""
        for member in groups.get(node, [node]):
            yield from member.all_input_nodes
            if member in previous:
                yield previous[member]

    _merge_neighbours(groups, inputs)
    position = {node: index for index, node in enumerate(nodes)}
    leaders = {node: members[0] for node, members in groups.items()}
    order = ancestors(
        (leaders.get(node, node) for node in (*placeholders(graph), *nodes)),
        lambda node: (leaders.get(source, source) for source in inputs(node)),
    )
    runs = [sorted(groups.get(node, [node]), key=position.__getitem__) for node in order]
    for earlier, later in pairwise(node for run in runs for node in run):
        if earlier.next is not later:
            earlier.append(later)
    for run in runs:
        if run[0] in groups and not set(run).issuperset(user for node in run for user in node.users):
            outline(run, lambda body, operands: (hints_wrapper, (body, tuple(operands), {}), {"hints": {"kind": kind}}))


def _has_stable_items(node: Node, effects: Effects) -> bool:
    """A group returns tensors, so an op with several results must take all of their `getitem`s along."""
    return not isinstance(fake(node), (list, tuple)) or all(map(effects.is_stable, node.users))


def _merge_neighbours(groups: dict[Node, list[Node]], inputs: Callable[[Node], Iterable[Node]]) -> None:
    """Join the groups at the two ends of each edge, wherever that makes no cycle."""
    edges = [(source, node) for node in groups for source in node.all_input_nodes if source in groups]
    while True:
        blocked = []
        for source, reader in edges:
            earlier, later = groups[source], groups[reader]
            if earlier is later:
                continue
            if _has_detour(earlier, later, groups, inputs):
                blocked.append((source, reader))
                continue
            small, large = sorted((earlier, later), key=len)
            large += small
            groups.update(dict.fromkeys(small, large))
        # A merge may have swallowed the detour that blocked another.
        if len(blocked) == len(edges):
            return
        edges = blocked


def _has_detour(
    earlier: list[Node], later: list[Node], groups: dict[Node, list[Node]], inputs: Callable[[Node], Iterable[Node]]
) -> bool:
    """Whether `later` also depends on `earlier` by way of something else, which merging them would make a cycle."""

    def leader(node: Node) -> Node:
        return groups[node][0] if node in groups else node

    seen = {leader(source) for source in inputs(later[0])} - {earlier[0], later[0]}
    pending = deque(seen)
    while pending:
        for source in map(leader, inputs(pending.popleft())):
            if source is earlier[0]:
                return True
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return False
