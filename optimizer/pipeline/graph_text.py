"""`--print-after`: a graph as text, one node to a line, each after its inputs."""

from collections.abc import Iterator, Mapping

from torch.fx import Graph, GraphModule, Node

from frostfold.graph.nodes import ancestors, dtype, is_tensor, placeholders, results, shape, subgraph
from frostfold.graph.program import Program
from frostfold.report.digest import printable


def graph_text(program: Program) -> str:
    return "\n".join(map(printable, _lines(program.graph, program.weights)))


def _lines(graph: Graph, weights: Mapping[Node, str]) -> Iterator[str]:
    for node in ancestors([*placeholders(graph), *graph.nodes]):
        if node.op == "placeholder":
            yield f"{_declared(node)} = weight {weights[node]}" if node in weights else f"{_declared(node)} = input"
        elif node.op == "output":
            yield f"return {', '.join(map(repr, results(graph)))}"
        elif node.op == "get_attr":
            yield f"{node.name}:"
            if isinstance(inner := subgraph(node), GraphModule):
                yield from (f"    {line}" for line in _lines(inner.graph, {}))
        else:
            arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
            yield f"{_declared(node)} = {_op_name(node)}({', '.join(arguments)})"


def _declared(node: Node) -> str:
    if not is_tensor(node):
        return node.name
    return f"{node.name}: {str(dtype(node)).removeprefix('torch.')}[{', '.join(map(str, shape(node)))}]"


def _op_name(node: Node) -> str:
    is_torch_op = hasattr(node.target, "namespace")
    return str(node.target) if is_torch_op else getattr(node.target, "__name__", str(node.target))
