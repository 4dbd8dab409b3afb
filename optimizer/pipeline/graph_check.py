"""`--check-graph`: what must hold for a program between any two passes.

The order of the nodes is not among these: the rewriter adds nodes where it stands, and sorts them only before folding.
"""

from collections.abc import Iterator

from torch._ops import OpOverload
from torch.fx import Graph, Node

from frostfold.graph.fakes import CANNOT_INFER
from frostfold.graph.nodes import ancestors, dtype, fake, is_static, is_tensor, placeholders, results, shape, walk
from frostfold.graph.program import Program


def first_defect(program: Program) -> str | None:
    return next(_defects(program), None)


def _defects(program: Program) -> Iterator[str]:
    """Each check relies on those before it."""
    for graph in dict.fromkeys(node.graph for node in walk(program.graph)):
        yield from _broken_edges(graph)
    yield from _signature_defects(program)
    for node in program.graph.nodes:
        if is_tensor(node) and _has_stale_value(program, node):
            yield f"the recorded shape or dtype of {node.name} is not what its op gives"


def _broken_edges(graph: Graph) -> Iterator[str]:
    nodes = set(graph.nodes)
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source not in nodes:
                yield f"{node.name} reads {source.name}, which is not in its graph"
            elif source.op == "call_function" and "val" not in source.meta:
                yield f"{source.name} has no recorded value"
    # Without a cycle, this puts every node after its inputs.
    position = {node: index for index, node in enumerate(ancestors(graph.nodes))}
    for node in graph.nodes:
        if any(position[source] >= position[node] for source in node.all_input_nodes):
            yield f"{node.name} depends on its own result"


def _signature_defects(program: Program) -> Iterator[str]:
    for node in set(placeholders(program.graph)).symmetric_difference(program.inputs):
        yield f"the graph and its signature disagree about the input {node.name}"
    if len(results(program.graph)) != len(program.outputs):
        yield f"the graph has {len(results(program.graph))} results, and its signature {len(program.outputs)}"
    names = list(program.weights.values())
    if len(set(names)) < len(names):
        yield "two weights have one name"
    for node, tensor in program.tensors.items():
        if not program.is_weight(node) or (tensor.shape, tensor.dtype) != (fake(node).shape, dtype(node)):
            yield f"the tensor of {node.name} fits no weight of the graph"


def _has_stale_value(program: Program, node: Node) -> bool:
    """Only pure ops on static shapes are inferred again. Others could edit a fake value, or make a new symbol."""
    if not isinstance(node.target, OpOverload) or node.target._schema.is_mutable:
        return False
    if not all(is_tensor(value) and is_static(shape(value)) for value in (node, *node.all_input_nodes)):
        return False
    try:
        inferred = program.fakes.infer(node.target, node.args, node.kwargs)
    except CANNOT_INFER:
        return False  # some ops have no fake kernel, or read values
    return is_static(inferred.shape) and (inferred.shape, inferred.dtype) != (fake(node).shape, dtype(node))
