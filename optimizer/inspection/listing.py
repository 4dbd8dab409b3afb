"""A program's JSON as a flat list of ops, which is quick to make and needs none of them to be registered."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from frostfold.files.layout import DTYPES, byte_size, example_sizes, text
from frostfold.report.records import Value

#: Ends each graph and subgraph, and reads its results.
RETURN = "return"
_WEIGHT_NAMES = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
# What torch records for the nodes that its own passes add.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
_BY_KEYWORD = 2  # how the file marks a keyword argument
_INFIX = {"Add": " + ", "Mul": "*", "Pow": "**", "FloorDiv": "//"}


@dataclass(eq=False)
class Edge:
    """A value that ops pass on. One without a maker is an input or a weight, and has the user's name for it."""

    name: str
    meta: Any  # None unless it is a tensor
    maker: Op | None = None
    outer: Edge | None = None  # what the caller passes, for the input of a subgraph
    #: For the result of a region or a branch: what each of its subgraphs returns in that place.
    inner: list[Edge] = field(default_factory=list)

    @property
    def value(self) -> Value:
        if self.meta is None:
            return Value(self.name, "scalar", None)
        return Value(self.name, DTYPES[self.meta["dtype"]][0], list(map(_size, self.meta["sizes"])))

    @property
    def example_shape(self) -> list[int]:
        return example_sizes(self.meta["sizes"])

    @property
    def bytes(self) -> int:
        return byte_size(self.meta)


@dataclass(eq=False)
class Op:
    """One call in the graph or in a subgraph."""

    target: str
    module: str
    depth: int  # how many subgraphs it is inside
    arguments: dict[str, Any]  # edges and literals by name, or by position where the op has no schema
    makes: list[Edge] = field(default_factory=list)
    outs: list[str] = field(default_factory=list)  # the arguments that it puts its results into

    def __post_init__(self) -> None:
        self.kind = op_kind(self.target)
        #: As the table of traits names it.
        self.name = ".".join(self.target.split(".")[2:4])
        self.reads = list(edges_in(list(self.arguments.values())))

    @property
    def tensors(self) -> list[Edge]:
        return [edge for edge in self.reads if edge.meta]


class Listing:
    """The ops of a program in the order in which they run, joined by edges."""

    def __init__(self, module: Any) -> None:
        graph, self.signature = module["graph"], module["signature"]
        #: Every op, with a subgraph's right after the op that runs it.
        self.lines: list[Op] = []
        self.edges: dict[str, Edge] = {}
        self.weights: dict[str, Edge] = {}
        for spec in self.signature["input_specs"]:
            ((kind, content),) = spec.items()
            if kind in _WEIGHT_NAMES:
                edge = _decode({"as_tensor": content["arg"]}, graph, self.edges)
                edge.name = text(content[_WEIGHT_NAMES[kind]])
                self.weights[edge.name] = edge
        self._graph = graph
        self._add(graph, self.edges, depth=0)
        self.ops = [op for op in self.lines if op.target != RETURN]

    def value(self, argument: Any) -> Value:
        """An input or output of the program."""
        decoded = _decode(argument, self._graph, self.edges)
        if not isinstance(decoded, Edge):
            return Value("", repr(decoded), None)
        return decoded.value if decoded.meta else Value(decoded.name, next(iter(argument)).split("_")[-1], None)

    def _add(self, graph: Any, edges: dict[str, Edge], depth: int) -> None:
        for node in graph["nodes"]:
            given = {text(item["name"]) or str(position): item["arg"] for position, item in enumerate(node["inputs"])}
            arguments = {name: _decode(arg, graph, edges) for name, arg in given.items() if "as_graph" not in arg}
            op = Op(node["target"], _module(node["metadata"]), depth, arguments)
            op.makes = list(edges_in([_decode(output, graph, edges) for output in node["outputs"]]))
            op.outs = _outs(node)
            for edge in op.makes:
                edge.maker = op
            self.lines.append(op)
            for inner in (arg["as_graph"]["graph"] for arg in given.values() if "as_graph" in arg):
                self._add(inner, _parameters(inner, op), depth + 1)
                for edge, returned in zip(op.makes, self.lines[-1].reads, strict=False):
                    edge.inner.append(returned)
        results = {str(position): _decode(arg, graph, edges) for position, arg in enumerate(graph["outputs"])}
        self.lines.append(Op(RETURN, "", depth, results))


def op_kind(target: str) -> str:
    """`conv2d` for `torch.ops.aten.conv2d.default`; other namespaces keep their name."""
    if not target.startswith("torch.ops."):
        return target.removeprefix("_")
    namespace, name = target.split(".")[2:4]
    return name if namespace in ("aten", "higher_order") else f"{namespace}.{name}"


def edges_in(argument: Any) -> Iterator[Edge]:
    if isinstance(argument, Edge):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from edges_in(item)


def _outs(node: Any) -> list[str]:
    """An `out` overload takes its destinations last, by keyword: one for each result."""
    keywords = [
        text(item["name"])
        for item in node["inputs"]
        if item.get("kind") == _BY_KEYWORD and item["arg"].keys() & {"as_tensor", "as_tensors"}
    ]
    if "out" in keywords:
        return ["out"]
    is_filled = node["target"].startswith("torch.ops.aten.") and len(keywords) >= len(node["outputs"]) > 1
    return keywords[-len(node["outputs"]) :] if is_filled else []


def _parameters(graph: Any, call: Op) -> dict[str, Edge]:
    """A subgraph's inputs, which take the last operands of its call."""
    edges: dict[str, Edge] = {}
    inputs = list(edges_in([_decode(argument, graph, edges) for argument in graph["inputs"]]))
    for position, edge in enumerate(inputs):
        edge.name = f"operand {position}"
    for edge, operand in zip(reversed(inputs), reversed(call.reads), strict=False):
        edge.outer = operand
    return edges


def _decode(argument: Any, graph: Any, edges: dict[str, Edge]) -> Any:
    """Edges are made as they are first named."""
    ((kind, content),) = argument.items()
    if kind in ("as_tensor", "as_name"):
        name = content["name"] if kind == "as_tensor" else content
        return edges.setdefault(name, Edge(text(name), graph["tensor_values"].get(name)))
    if kind == "as_tensors":
        return [_decode({"as_tensor": item}, graph, edges) for item in content]
    if kind == "as_nested_tensors":
        return [_decode({"as_tensors": item}, graph, edges) for item in content]
    if kind.startswith(("as_sym_", "as_optional_tensor")):
        is_list = isinstance(content, list)
        return [_decode(item, graph, edges) for item in content] if is_list else _decode(content, graph, edges)
    if kind == "as_string_to_argument":
        return {key: _decode(item, graph, edges) for key, item in content.items()}
    if kind == "as_scalar_type":
        return DTYPES[content][0]
    if kind == "as_device":
        return content["type"] + ("" if content.get("index") is None else f":{content['index']}")
    return None if kind == "as_none" else content


def _module(metadata: dict[str, str]) -> str:
    """The innermost of `key,path,class;key,path,class`."""
    entries = (entry.split(",") for entry in reversed(metadata.get("nn_module_stack", "").split(";")))
    return next((entry[1] for entry in entries if len(entry) == 3 and entry[1] not in ("", _NO_MODULE)), "")


def _size(size: Any) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    return _readable(ast.parse(size["as_expr"]["expr_str"], mode="eval").body, nested=False)


def _readable(expression: ast.expr, *, nested: bool = True) -> str:
    """Sizes are stored as sympy constructor calls."""
    if isinstance(expression, ast.Constant):
        return str(expression.value)
    if not isinstance(expression, ast.Call):
        return ast.unparse(expression)
    name, parts = ast.unparse(expression.func), list(map(_readable, expression.args))
    if name in ("Symbol", "Integer"):
        return parts[0]
    if name not in _INFIX:
        return f"{name}({', '.join(parts)})"
    joined = _INFIX[name].join(parts).replace("+ -", "- ")
    return f"({joined})" if nested else joined
