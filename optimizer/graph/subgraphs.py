"""Moves nodes out of a subgraph, or into a new one."""

import operator
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from frostfold.graph.nodes import fake, inherit_origin, is_getitem, placeholders, results, subgraph
from frostfold.graph.program import Uncompiled


def attach(graph: Graph, attribute: Any) -> Node:
    """A `get_attr` node for a subgraph, at the graph's insertion point."""
    owner: Any = graph.owning_module
    names = (f"subgraph_{number}" for number in count(len(owner._modules)))
    name = next(name for name in names if not hasattr(owner, name))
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


def outline(nodes: Sequence[Node], make_call: Callable[[Node, list[Node]], tuple[Any, Any, Any]]) -> None:
    """Replace nodes, given in order, with a call of a subgraph that holds them, at the place of the last one.

    `make_call` gives the call's op, args and kwargs, from the subgraph's node and the operands.
    """
    graph, members, inner = nodes[0].graph, set(nodes), Graph()
    operands = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in members))
    copies = {source: inner.placeholder(source.name) for source in operands}
    for source, stand_in in copies.items():
        stand_in.target, stand_in.meta["val"] = stand_in.name, fake(source)
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    read_outside = [node for node in nodes if not members.issuperset(node.users)]
    inner.output(tuple(copies[node] for node in read_outside))
    with graph.inserting_before(nodes[-1]):
        call = graph.call_function(*make_call(attach(graph, Uncompiled({}, inner)), operands))
        call.meta["val"] = tuple(map(fake, read_outside))
        inherit_origin(call, nodes[-1])
        for position, node in enumerate(read_outside):
            item = graph.call_function(operator.getitem, (call, position))
            item.meta["val"] = fake(node)
            inherit_origin(item, node)
            node.replace_all_uses_with(item, lambda user: user not in members)
    for node in reversed(nodes):
        graph.erase_node(node)
