"""Copies a subgraph into the graph that calls it."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from frostfold.nodes import is_getitem, placeholders, results, subgraph


def attach(graph: Graph, attribute: Any) -> Node:
    """A `get_attr` node for a subgraph, at the graph's insertion point."""
    owner = graph.owning_module
    name = next(name for number in count() if not hasattr(owner, name := f"subgraph_{number}"))
    setattr(owner, name, attribute)
    return graph.create_node("get_attr", name)


def can_inline(call: Node, body: GraphModule) -> bool:
    returns_one = isinstance(body.graph.output_node().args[0], Node)
    return all(isinstance(result, Node) for result in results(body.graph)) and (
        returns_one or all(map(is_getitem, call.users))
    )


def inline(call: Node, body: GraphModule, operands: Sequence[Any]) -> dict[Node, Any]:
    """Replace `call` with the nodes of `body`. Returns the copy of each."""
    graph = call.graph
    copies: dict[Node, Any] = dict(zip(placeholders(body.graph), operands, strict=True))
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op == "get_attr":
                copies[node] = attach(graph, subgraph(node))
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
    returned: Any = map_arg(body.graph.output_node().args[0], copies.__getitem__)
    if isinstance(returned, Node):
        call.replace_all_uses_with(returned)
    for item in list(call.users):
        item.replace_all_uses_with(returned[item.args[1]])
        graph.erase_node(item)
    sources = call.all_input_nodes
    graph.erase_node(call)
    for source in sources:
        if source.op == "get_attr" and not source.users:
            graph.erase_node(source)
    return copies
