"""Keeps the error that a layer raises for an input of another dtype, where what replaces the layer would not."""

from collections.abc import Collection

from torch.fx import Node

from frostfold.graph.nodes import aten, dtype, inherit_origin, is_tensor, operand, restore_order
from frostfold.rewriting.rewriter import Rewriter


def guard_input_dtypes(g: Rewriter, layers: Collection[Node]) -> bool:
    """ATen refuses a uint8 image for an fp32 layer. A cast would accept it, and oneDNN would compute in uint8.

    One check often settles the dtypes of all later layers, so they are taken in order. Returns whether it added any.
    """
    if all(operand(layer) in g.sure_dtypes for layer in layers):
        return False
    graph, added = g.program.graph, False
    restore_order(graph)
    for node in list(graph.nodes):
        if node in layers and operand(node) not in g.sure_dtypes:
            chain = _dtype_chain(g, operand(node))
            first_reader = min(chain[-1].users)
            with graph.inserting_before(first_reader):
                check = graph.call_function(
                    aten._assert_tensor_metadata.default, (chain[-1],), {"dtype": dtype(chain[-1])}
                )
            check.meta["val"] = None
            inherit_origin(check, node)
            g.constants.add(check)
            for settled in (check, *reversed(chain)):
                g.sure_dtypes.add(settled)
            added = True
        g.sure_dtypes.add(node)
    return added


def _dtype_chain(g: Rewriter, value: Node) -> list[Node]:
    """The value, and back from it each one that hands its dtype on. A check on the last holds for all of them."""
    chain = [value]
    while value.op == "call_function" and value.args and is_tensor(source := value.all_input_nodes[0]):
        if not g.sure_dtypes.follows(value, source):
            break
        chain.append(value := source)
    return chain
