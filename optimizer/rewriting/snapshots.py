"""Notes the graph around a rewrite, before and after, for reports to draw."""

from collections.abc import Callable, Collection, Iterable
from functools import cache
from graphlib import TopologicalSorter
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from frostfold.graph.nodes import is_tensor, shape
from frostfold.inspection.listing import op_kind
from frostfold.report.records import Step

_MOST_NOTED = 48
_MOST_CHANGED = 12
_MOST_NEIGHBOURS = 5


def kind_of(node: Node) -> str:
    return _op_name(node.target) if node.op == "call_function" else node.name


@cache
def _op_name(op: Any) -> str:
    return op_kind(f"torch.ops.{op}") if isinstance(op, OpOverload) else str(getattr(op, "__name__", op))


def shape_of(node: Node) -> str:
    return f"[{', '.join(map(str, shape(node)))}]" if is_tensor(node) else ""


class Snapshot:
    """The neighbourhood of a rewrite's root, noted just before the edit and compared with the graph just after it."""

    def __init__(self, root: Node, built: Collection[Node]) -> None:
        self._root, self._built = root, set(built)
        # Erasing a node clears its arguments, so they are noted now.
        self._inputs = {node: node.all_input_nodes for node in _nearest([root], self._neighbours, _MOST_NOTED)}

    def _neighbours(self, node: Node) -> list[Node]:
        users = node.users if len(node.users) <= _MOST_NEIGHBOURS else ()
        return [other for other in (*node.all_input_nodes[:_MOST_NOTED], *users) if other not in self._built]

    def _only_built(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if node in self._built]

    def removed(self) -> list[Node]:
        return [node for node in self._inputs if node._erased]

    def before_and_after(self) -> tuple[tuple[Step, ...], ...]:
        old = self._inputs
        gone = self.removed() or [self._root]
        rewired = [node for node in old if not node._erased and node.all_input_nodes != old[node]]
        readers = rewired[:_MOST_NEIGHBOURS]
        fresh = [source for node in readers for source in _new_inputs(node, old[node])]
        added = _nearest(self._only_built(fresh), lambda node: self._only_built(node.all_input_nodes), _MOST_CHANGED)
        before = _steps(gone[:_MOST_CHANGED], readers, old, lambda node: "removed" if node._erased else "kept")
        shown = [*added, *fresh] if readers else [node for node in (self._root, *old[self._root]) if not node._erased]
        new = {node: node.all_input_nodes if node in added or node in readers else [] for node in (*shown, *readers)}
        return before, _steps(shown, readers, new, lambda node: "added" if node in self._built else "kept")


def _new_inputs(node: Node, before: list[Node]) -> list[Node]:
    known = set(before)
    return [source for source in node.all_input_nodes if source not in known]


def _nearest(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], most: int) -> list[Node]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        if len(found) >= most:
            break
        fresh = [other for other in neighbours(node) if other not in seen]
        found += fresh
        seen.update(fresh)
    return found[:most]


def _steps(
    core: Collection[Node], readers: list[Node], inputs: dict[Node, list[Node]], role: Callable[[Node], str]
) -> tuple[Step, ...]:
    """The core with its inputs, and the readers without their other inputs."""
    members = set(core)
    edges = {node: [source for source in inputs[node] if source in members] for node in readers}
    edges |= {node: inputs[node][:_MOST_NEIGHBOURS] for node in core if node not in edges}
    positions = {node: position for position, node in enumerate(TopologicalSorter(edges).static_order())}
    return tuple(
        Step(kind_of(node), shape_of(node), tuple(positions[source] for source in edges.get(node, ())), role(node))
        for node in positions
    )
