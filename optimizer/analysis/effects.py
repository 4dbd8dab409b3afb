"""Which values are written or returned, through any view, and which nodes may therefore be rewritten."""

from collections.abc import Iterable
from functools import cached_property

from torch.fx import Graph, Node

from frostfold.analysis import ops
from frostfold.analysis.shapes import doubtful_shapes
from frostfold.graph import marks
from frostfold.graph.nodes import ancestors, device_override, fake, is_tensor, nodes_in, results, symbols
from frostfold.graph.program import Program
from frostfold.graph.tensors import by_storage


def is_kept(node: Node) -> bool:
    return marks.KEPT.is_on(node)


def has_data_dependent_size(node: Node) -> bool:
    return any(symbol.name.startswith(("u", "zuf")) for symbol in symbols(fake(node)))


def aliases(values: Iterable[Node]) -> list[Node]:
    """Every value that may share storage with one of these."""
    bases = ops.storage_of(*values)
    return ancestors(bases, lambda node: [user for user in node.users if node in ops.aliased_inputs(user)])


class Effects:
    """What every rule and the split ask about mutation and aliasing.

    A node is *stable* if it is a pure function of values that never change, and its own result never changes.
    Only stable nodes are rewritten, so rules can reason as if the graph were functional and unordered.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        graph = program.graph
        self.under_mode = under_mode_switch(graph)
        #: Values whose storage the caller receives.
        self.returned = set(ops.storage_of(*nodes_in(results(graph))))
        #: Values that change, or whose storage is read directly.
        self.volatile = volatile_values(program)
        self._stride_sensitive = self._find_stride_sensitive()
        self._unstable = {node for node in graph.nodes if not self._is_rewritable(node)}

    def is_stable(self, node: Node) -> bool:
        return node not in self._unstable

    def needs_strides(self, node: Node) -> bool:
        """Whether the node must get its inputs with the strides that they had.

        Strides decide, for one, whether a write through a `reshape` reaches the tensor behind it.
        """
        if node.op != "call_function" or self.is_stable(node) or ops.is_check(node):
            return False
        is_in_place = ops.written_inputs(node) and ops.written_inputs(node) == ops.aliased_inputs(node)
        return node in self._stride_sensitive or not is_in_place

    def is_removable(self, node: Node) -> bool:
        """Whether anything but its result would be missed."""
        return node.op in ("call_function", "get_attr") and not (
            is_kept(node)
            or node in self.under_mode
            or ops.is_opaque(node)
            or ops.is_check(node)
            or ops.is_random(node)
            or ops.written_inputs(node)
            or has_data_dependent_size(node)
        )

    def _is_rewritable(self, node: Node) -> bool:
        return (
            node.op == "call_function"
            and self.is_removable(node)
            and node not in self._stride_sensitive
            and not any(map(device_override, (node, *node.all_input_nodes)))
            and self.volatile.isdisjoint((node, *node.all_input_nodes))
        )

    def _find_stride_sensitive(self) -> set[Node]:
        """The nodes that need the strides that they had, or whose recorded shapes cannot be relied on."""
        nodes = list(self._program.graph.nodes)
        found = {node for node in nodes if ops.depends_on_strides(node)}
        # Layouts are restored by a dense copy, so that copy must come before any slicing.
        sources = [source for node in found for source in node.all_input_nodes]
        views = ancestors(sources, lambda node: node.all_input_nodes[:1] if ops.is_true_view(node) else [])
        found.update(filter(ops.is_true_view, views), self.under_mode, doubtful_shapes(self._program))
        found.update(near for node in filter(has_data_dependent_size, nodes) for near in (node, *node.users))
        return found

    @cached_property
    def written(self) -> set[Node]:
        """The volatile values that the program, or another of its model, may write."""
        writes = (target for node in self._program.graph.nodes for target in ops.written_inputs(node))
        return _sharing_storage(self._program, [*self._program.written_back(), *_shared_state(self._program), *writes])

    @cached_property
    def exposed(self) -> set[Node]:
        """The volatile values that the caller may write, through a weight that the program returns."""
        return _sharing_storage(self._program, _exposed_weights(self._program))


def volatile_values(program: Program) -> set[Node]:
    """Values that change, or whose storage is read directly."""
    targets = [*program.written_back(), *_shared_state(program)]
    for node in program.graph.nodes:
        targets += node.all_input_nodes if ops.reads_storage(node) else ops.written_inputs(node)
    exposed = _exposed_weights(program)
    volatile = _sharing_storage(program, [*targets, *exposed])
    if exposed and targets:  # the caller may pass back state that an earlier call returned
        volatile.update(aliases(filter(is_tensor, program.user_inputs)))
    return volatile


def _shared_state(program: Program) -> list[Node]:
    return [node for node, name in program.weights.items() if name in program.shared_state]


def _exposed_weights(program: Program) -> list[Node]:
    """A weight that is handed to the caller can be edited there, like any other state."""
    return [node for node in ops.storage_of(*nodes_in(program.user_outputs())) if program.is_weight(node)]


def _sharing_storage(program: Program, values: list[Node]) -> set[Node]:
    """Every value that may share storage with one of these, through tied weights and the caller's inputs too."""
    if not values:
        return set()
    bases = set(ops.storage_of(*values))
    for group in by_storage(program.tensors):
        if not bases.isdisjoint(group):
            bases.update(group)
    inputs = list(filter(is_tensor, program.user_inputs))
    if not bases.isdisjoint(inputs):  # the caller may pass one tensor twice
        bases.update(inputs)
    return set(aliases(bases))


def under_mode_switch(graph: Graph) -> set[Node]:
    """The nodes from the first change of mode to the last, whose ops may not mean what they say."""
    nodes = list(graph.nodes)
    switches = [position for position, node in enumerate(nodes) if ops.switches_mode(node)]
    return set(nodes[switches[0] : switches[-1] + 1]) if switches else set()
