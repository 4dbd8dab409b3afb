"""When a region may itself copy into an input or into state, as a step of generation does into its cache.

Torch must be able to compute the region again after it has written, and kernels must be free to move. So a write
lies wholly beyond every element of its tensor that the region has touched before.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch.fx import Graph, Node

from frostfold.analysis import ops
from frostfold.graph.nodes import aten, is_getitem, is_tensor, nodes_in, operand
from frostfold.runtime.engine.lowering.builder import Builder
from frostfold.runtime.engine.plan.expressions import Lookup, leaves
from frostfold.runtime.engine.plan.sizes import evaluate
from frostfold.runtime.engine.plan.views import Buffer, View


def is_write(node: Node) -> bool:
    return node.target is aten.copy_.default


def viewed(node: Node) -> Node:
    """What the node is a view of, through ops that take one tensor and give one."""
    while not is_getitem(node) and ops.is_true_view(node) and sum(map(is_tensor, node.all_input_nodes)) == 1:
        node = operand(node)
    return node


def destinations(graph: Graph) -> set[Node]:
    """The inputs and state that the graph copies into."""
    bases = (viewed(operand(node)) for node in graph.nodes if is_write(node))
    return {base for base in bases if base.op == "placeholder"}


class Writes:
    """Follows one region's ops as they are lowered."""

    def __init__(self, builder: Builder, allowed: Collection[Node], volatile: Collection[Node]) -> None:
        self._builder, self._allowed, self._volatile = builder, allowed, volatile
        #: The inputs and state that the region writes.
        self.targets: dict[Node, None] = {}
        #: Since the last write to each buffer, and with that write.
        self._touched: dict[Buffer, set[View]] = defaultdict(set)
        #: What the region reads through a view that torch made, and so as another buffer.
        self._read_indirectly: set[Node] = set()

    def note(self, node: Node, members: Mapping[Node, None], has_kernels: bool) -> None:
        """For a node that has just been lowered. Raises `Unsupported` if it cannot join the region."""
        if not self._allowed:
            return
        b, sources = self._builder, node.all_input_nodes
        from_torch = (each for each in sources if each not in members and each.op != "placeholder" and is_tensor(each))
        indirect = self._read_indirectly.union(ops.storage_of(*from_torch))
        targets = self.targets | ({viewed(operand(node)): None} if is_write(node) else {})
        b.require(indirect.isdisjoint(targets), "it would read and write one tensor through unrelated views")
        if is_write(node):
            self._note_write(node, members)
        elif has_kernels or not ops.is_true_view(node):  # even a `clone` stands for the elements as they are now
            for view in (b.values[source] for source in sources if isinstance(b.values[source], View)):
                self._touched[view.buffer].add(view)
        self._read_indirectly, self.targets = indirect, targets

    def _note_write(self, node: Node, members: Mapping[Node, None]) -> None:
        b, base = self._builder, viewed(operand(node))
        place, source = (b.values[each] for each in nodes_in(node.args)[:2])
        b.require(base in self._allowed and place.buffer is b.values[base].buffer, "it writes to a temporary")
        # Torch would have raised at a bad index, and never have come to this write.
        parts = (leaf for step in b.steps for leaf in leaves(step.kernel.epilogue))
        b.require(not any(isinstance(part, Lookup) for part in parts), "it comes after a lookup, which may fail")
        # What may be a view is made behind the region if it is read there. If it is a copy, that would be too late.
        unsure = (each for each in members if each in self._volatile and ops.view_base(each).op != "placeholder")
        is_settled = all(user in members or user is node for each in unsure for user in each.users)
        b.require(is_settled, "a copy of what it writes may still be needed")
        for view in self._touched[place.buffer].union([source] if source.buffer is place.buffer else []):
            b.require(evaluate(view.last_offset) < evaluate(place.offset), "it may overwrite what was just read")
            b.require_at_most(view.last_offset + 1, place.offset)
        self._touched[place.buffer] = {place}
        if source.buffer is not place.buffer:
            self._touched[source.buffer].add(source)

    def must_precede(self, node: Node) -> bool:
        """Whether an op that is left to torch could tell if it ran before the region's writes."""
        if not self.targets or ops.is_true_view(node):
            return False
        read = (source for source in node.all_input_nodes if not ops.reads_only_metadata(node, source))
        return ops.is_check(node) or ops.may_fail_on_values(node) or any(each in self._volatile for each in read)
