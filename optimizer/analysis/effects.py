"""Which values are written or returned, through any view, and which nodes may therefore be rewritten."""

from collections.abc import Iterable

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
    """The one authority on mutation and aliasing.

    A node is *stable* if it is a pure function of values that never change, and its own result never changes.
    Only stable nodes are rewritten, so rules can reason as if the graph were functional and unordered.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        graph = program.graph
        self.under_mode = under_mode_switch(graph)
        #: Values whose storage the caller receives.
        self.returned = set(ops.storage_of(*nodes_in(results(graph))))
        self.volatile = volatile_values(program)
        self._rigid = self._find_rigid()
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
        return node in self._rigid or not is_in_place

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
            and node not in self._rigid
            and not any(map(device_override, (node, *node.all_input_nodes)))
            and self.volatile.isdisjoint((node, *node.all_input_nodes))
        )

    def _find_rigid(self) -> set[Node]:
        nodes = list(self._program.graph.nodes)
        rigid = {node for node in nodes if ops.depends_on_strides(node)} | self.under_mode
        rigid.update(doubtful_shapes(self._program))
        rigid.update(near for node in filter(has_data_dependent_size, nodes) for near in (node, *node.users))
        # Layouts are restored by a dense copy, so that copy must come before any slicing.
        sources = [source for node in rigid if ops.depends_on_strides(node) for source in node.all_input_nodes]
        views = ancestors(sources, lambda node: node.all_input_nodes[:1] if ops.is_true_view(node) else [])
        return rigid | set(filter(ops.is_true_view, views))


def volatile_values(program: Program) -> set[Node]:
    """Values that change, or whose storage is read directly."""
    targets = list(program.written_back())
    for node in program.graph.nodes:
        targets += node.all_input_nodes if ops.reads_storage(node) else ops.written_inputs(node)
    # A weight that is handed to the caller can be edited there, like any other state.
    handed_out = ops.storage_of(*nodes_in(program.user_outputs()))
    exposed = [node for node in handed_out if program.is_weight(node)]
    bases = set(ops.storage_of(*targets, *exposed))
    for group in by_storage(program.tensors):
        if not bases.isdisjoint(group):
            bases.update(group)
    # The caller may pass one tensor twice, or pass back state that an earlier call returned.
    inputs = list(filter(is_tensor, program.user_inputs))
    if not bases.isdisjoint(inputs) or (exposed and targets):
        bases.update(inputs)
    return set(aliases(bases))


def under_mode_switch(graph: Graph) -> set[Node]:
    """The nodes from the first change of mode to the last, whose ops may not mean what they say."""
    nodes = list(graph.nodes)
    switches = [position for position, node in enumerate(nodes) if ops.switches_mode(node)]
    return set(nodes[switches[0] : switches[-1] + 1]) if switches else set()
