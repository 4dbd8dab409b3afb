"""Decides which constant values are stored, within a limit on the bytes of the weights."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants, Reason
from frostfold.common.op_traits import Trait
from frostfold.graph import marks
from frostfold.graph.nodes import ancestors, aten, byte_size, fake, has, is_getitem, is_tensor, operand, packet, shape
from frostfold.graph.program import Program
from frostfold.graph.tensors import by_storage

_COPIES = ops.named("clone lift_fresh_copy _to_copy")
_CALL_OVERHEAD = 2000  # what dispatching one op costs, in elements


@dataclass(frozen=True)
class Split:
    """The division of a program into what is computed once and what is computed on every call."""

    folded: list[Node]  # the values that become weights
    fresh: set[Node]  # those of them that each call must copy
    constant: list[Node]  # the ops that compute them, in order
    reasons: dict[Node, Reason]  # why each other node stays in the main graph


def weight_costs(program: Program) -> tuple[dict[Node, int], int]:
    """The bytes that dropping each weight saves, and the bytes of all weights. Overlapping ones save nothing."""
    costs: dict[Node, int] = {}
    total = 0
    for group in by_storage(program.tensors):
        separate = sum(map(byte_size, group))
        together = program.tensors[group[0]].untyped_storage().nbytes()
        costs |= {node: byte_size(node) if separate <= together else 0 for node in group}
        total += min(separate, together)
    return costs, total


def split(program: Program, constants: Constants, byte_limit: int) -> Split:
    """Fold all that costs no bytes, then the rest by the work saved for each byte, while it fits."""
    ledger = _Ledger(program, constants)
    groups = [ledger.exits(component) for component in ledger.components()]
    costly = [group for group in groups if not ledger.store(group, room=0)]
    if not ledger.store([node for group in costly for node in group], room=byte_limit - ledger.bytes):
        _spend(ledger, costly, byte_limit)

    folded = [node for node in program.graph.nodes if node in ledger.stored and ledger.readers[node]]
    reasons = {node: reason for node, reason in constants.reasons.items() if reason}
    for node in ledger.candidates:
        if node.op != "placeholder" and ledger.readers[node] and node not in ledger.stored:
            reasons.setdefault(node, why_not_stored(node))
    constant = [node for node in ancestors(folded) if node.op != "placeholder"]
    return Split(folded, {node for node in folded if node not in constants}, constant, reasons)


def _spend(ledger: "_Ledger", groups: list[list[Node]], byte_limit: int) -> None:
    """Store groups and single values, best first, while they fit."""
    singles = [[node] for node in ancestors(node for group in groups for node in group) if ledger.can_store(node)]
    for single in singles:
        ledger.store(single, room=0)
    choices = groups + [single for single in singles if not _views_a_weight(single[0])]
    queue = [(ledger.merit(choice), position) for position, choice in enumerate(choices)]
    heapq.heapify(queue)
    while queue:
        merit, position = heapq.heappop(queue)
        # Storing one value changes what its neighbours would save.
        if (current := ledger.merit(choices[position])) > merit:
            heapq.heappush(queue, (current, position))
        else:
            ledger.store(choices[position], room=max(byte_limit - ledger.bytes, 0))


class _Ledger:
    """The bytes that the main graph needs, as more and more of its constant nodes are stored."""

    def __init__(self, program: Program, constants: Constants) -> None:
        costs, total = weight_costs(program)
        self._costs = costs
        self._constants = constants
        self.candidates = dict.fromkeys(
            node
            for node in program.graph.nodes
            if node in constants or (constants.starts_constant(node) and _beats_a_copy(node))
        )
        self.stored: set[Node] = set()
        self.readers = Counter({node: len(node.users) for node in self.candidates})
        self.bytes = total - sum(costs[node] for node in costs if node in constants and not node.users)
        self._shared_views = self._find_shared_views()

    def _inputs(self, node: Node) -> list[Node]:
        return node.all_input_nodes if node in self.candidates else []

    def _is_read_directly(self, node: Node) -> bool:
        return node not in self._constants or any(user not in self.candidates for user in node.users)

    def _find_shared_views(self) -> set[Node]:
        """Views that together would take more room than the weight behind them."""
        views = defaultdict(list)
        for node in self.candidates:
            if is_tensor(node) and self._is_read_directly(node):
                views[free_base(node)].append(node)
        shared = (
            group
            for base, group in views.items()
            if base.op == "placeholder" and sum(map(byte_size, group)) > self._costs[base]
        )
        return set(ancestors(node for group in shared for node in group))

    def can_store(self, node: Node) -> bool:
        if node.op == "placeholder" or not is_tensor(node) or node in self._shared_views or has(node, Trait.SPARSE):
            return False
        value = fake(node)
        return bool(value.layout == torch.strided and byte_size(node) == value.numel() * value.element_size())

    def components(self) -> Iterable[list[Node]]:
        seen: set[Node] = set()
        for start in self.candidates:
            if start not in seen:
                component = ancestors([start], self._neighbours)
                seen.update(component)
                yield component

    def _neighbours(self, node: Node) -> list[Node]:
        users = node.users if node in self._constants else ()
        return [other for other in (*node.all_input_nodes, *users) if other in self.candidates]

    def exits(self, component: list[Node]) -> list[Node]:
        """The storable values nearest to the main graph."""
        needed = filter(self._is_read_directly, component)
        reached = ancestors(needed, lambda node: [] if self.can_store(node) else node.all_input_nodes)
        return list(filter(self.can_store, reached))

    def _trial(self, nodes: list[Node]) -> tuple[int, int, Counter[Node]]:
        """What storing these would do: the bytes added, the work saved, and the readers that each node loses."""
        chosen = {node for node in nodes if self.readers[node] and node not in self.stored}
        lost: Counter[Node] = Counter()
        growth, saved = sum(map(byte_size, chosen)), 0
        leaving = list(chosen)
        while leaving:
            node = leaving.pop()
            saved += _work(node)
            for source in node.all_input_nodes:
                lost[source] += 1
                if lost[source] < self.readers[source]:
                    continue
                if source.op == "placeholder":
                    growth -= self._costs[source]
                elif source in chosen or source in self.stored:
                    growth -= byte_size(source)
                else:
                    leaving.append(source)
        return growth, saved, lost

    def merit(self, nodes: list[Node]) -> tuple[bool, float]:
        """Lower is better."""
        growth, saved, _ = self._trial(nodes)
        return not all(map(marks.MUST_STORE.is_on, nodes)), -saved / max(growth, 1)

    def store(self, nodes: list[Node], room: int) -> bool:
        growth, _, lost = self._trial(nodes)
        if growth > max(room, 0):
            return False
        self.stored.update(node for node in nodes if self.readers[node])
        self.readers.subtract(lost)
        self.bytes += growth
        return True


def is_free_view(node: Node) -> bool:
    """Whether a constant node only relabels the storage of its input."""
    return ops.is_true_view(node) or (packet(node) in ops.RESHAPES and fake(operand(node)).is_contiguous())


def why_not_stored(node: Node) -> Reason:
    """For a constant that the split has left in the main graph."""
    values = (value for value in (node, *node.all_input_nodes) if is_tensor(value))
    if any(fake(value).layout != torch.strided for value in values) or has(node, Trait.SPARSE):
        return Reason.SPARSE
    copies = packet(node) in ops.RESHAPES and not is_free_view(node)
    copies = copies or (packet(node) is aten.contiguous and not fake(operand(node)).is_contiguous())
    return Reason.VIEW if ops.aliased_inputs(node) and not copies else Reason.TOO_LARGE


def free_base(node: Node) -> Node:
    while is_free_view(node):
        node = operand(node)
    return node


def _views_a_weight(node: Node) -> bool:
    return free_base(node).op == "placeholder"


def _beats_a_copy(node: Node) -> bool:
    """Whether storing a value and copying it on each call is less work than making it."""
    return is_tensor(node) and bool(node.all_input_nodes) and packet(node) not in _COPIES


def _work(node: Node) -> int:
    """An estimate of what one op costs, in elements read or written."""
    if is_getitem(node) or is_free_view(node):
        return _CALL_OVERHEAD
    touched = sum(math.prod(shape(value)) for value in (node, *node.all_input_nodes) if is_tensor(value))
    if has(node, Trait.MATMUL):
        left = operand(node, 1 if packet(node) is aten.addmm else 0)
        touched += math.prod(shape(node)) * shape(left)[-1] // 8
    return int(_CALL_OVERHEAD + touched)
