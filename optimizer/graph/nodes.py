"""Reading and editing graph nodes: arguments by name, shapes, origins and order."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph import marks

aten: Any = torch.ops.aten

# An int, or the sympy expression of a dynamic size. `==` on either proves equality and adds no guard.
Size = Any
Shape = tuple[Size, ...]

SYMBOLIC_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
ORIGIN_KEYS = ("stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack", "custom")


def fake(node: Node) -> Any:
    """The node's value without data: a fake tensor, a symbolic scalar, a list of them, or None."""
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(fake(node), torch.Tensor)


def expression(size: Any) -> Size:
    if not isinstance(size, SYMBOLIC_SCALARS):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def example(size: Any) -> Any:
    """What a size was when the program was exported; None if that depended on data."""
    return size.node.hint if isinstance(size, SYMBOLIC_SCALARS) else size


def shape(node: Node) -> Shape:
    value = fake(node)
    return tuple(map(expression, value.shape) if value._has_symbolic_sizes_strides else value.shape)


def example_shape(node: Node) -> tuple[int, ...]:
    return tuple(map(example, fake(node).shape))


def rank(node: Node) -> int:
    return len(fake(node).shape)


def dtype(node: Node) -> torch.dtype:
    result: torch.dtype = fake(node).dtype
    return result


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def byte_size(node: Node) -> int:
    """The bytes of a tensor of static shape. An expanded dimension takes none."""
    value = fake(node)
    extents = (size if stride else min(size, 1) for size, stride in zip(value.shape, value.stride(), strict=True))
    return int(math.prod(extents) * value.element_size())


def symbols(value: Any) -> set[Any]:
    """The symbols in a fake value's sizes."""
    if isinstance(value, torch.Tensor):
        value = value.shape if value._has_symbolic_sizes_strides else ()
    if isinstance(value, (list, tuple)):
        return {symbol for item in value if not isinstance(item, int) for symbol in symbols(item)}
    return set(value.node.expr.free_symbols) if isinstance(value, SYMBOLIC_SCALARS) else set()


def packet(node: Node) -> Any:
    """The op without its overload: `aten.add` for `aten.add.Tensor`."""
    return node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target


@cache
def op_name(op: Any) -> str:
    """`aten.add` for `aten.add.Tensor`, as the table of traits names it. Empty for anything but an overload."""
    return str(op.overloadpacket) if isinstance(op, OpOverload) else ""


def has(node: Node, *traits: Trait) -> bool:
    """Whether the node's op has any of these traits."""
    name = op_name(node.target)
    return any(has_trait(name, trait) for trait in traits)


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def operand(node: Node, position: int = 0) -> Node:
    """An argument that the op's schema guarantees to be a value of the graph."""
    value: Any = node.args[position] if position < len(node.args) else list(arguments(node).values())[position]
    return value  # type: ignore[no-any-return]


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in op._schema.arguments}


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by schema name, in schema order, with defaults filled in."""
    defaults = _defaults(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(argument, found.append)
    return found


def subgraph(node: Node) -> GraphModule:
    """The subgraph that a `get_attr` node names."""
    module: GraphModule = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return module


def subgraphs(node: Node) -> list[GraphModule]:
    """The subgraphs that a control-flow op or a region runs."""
    attributes = (subgraph(source) for source in node.all_input_nodes if source.op == "get_attr")
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def add_placeholder(name: str, value: Any, *, before: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.placeholder(name)
    node.target, node.meta["val"] = node.name, value  # the graph may have made the name unique
    return node


def results(graph: Graph) -> list[Any]:
    returned = graph.output_node().args[0]
    return list(returned) if isinstance(returned, (list, tuple)) else [returned]


def walk(graph: Graph) -> Iterator[Node]:
    """Every node, those of subgraphs included."""
    for node in graph.nodes:
        yield node
        if node.op == "get_attr" and isinstance(inner := subgraph(node), GraphModule):
            yield from walk(inner.graph)


def ancestors(roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] | None = None) -> list[Node]:
    """The roots and all that they reach through `inputs`, each after its own inputs. Does not recurse."""
    inputs = inputs or operator.attrgetter("all_input_nodes")
    seen: set[Node] = set()
    ordered: list[Node] = []
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        source = next(pending, None)
        if source is None:
            stack.pop()
            if node is not None:
                ordered.append(node)
        elif source not in seen:
            seen.add(source)
            stack.append((source, iter(inputs(source))))
    return ordered


def restore_order(graph: Graph) -> None:
    """Pull each value up before its first use, and leave every other node where it is."""
    previous = None
    for node in ancestors([*placeholders(graph), *graph.nodes]):
        if previous is not None and previous.next is not node:
            previous.append(node)
        previous = node


def inherit_origin(node: Node, source: Node) -> None:
    node.meta.update({key: source.meta[key] for key in ORIGIN_KEYS if key in source.meta})


def device_override(node: Node) -> str | None:
    return marks.DEVICE_OVERRIDE.get(node)


def module_paths(node: Node) -> list[str]:
    """The modules that were running when the node was traced, outermost first."""
    return [
        path for path, _ in node.meta.get("nn_module_stack", {}).values() if path and not path.startswith("_empty_nn")
    ]


def module_path(node: Node) -> str:
    return next(reversed(module_paths(node)), "")


_FRAME = re.compile(r'File "([^"]*)", line (\d+)[^\n]*(?:\n +([^\n]*))?')


def source_line(node: Node) -> str:
    """`file.py:12: code` of the innermost frame outside torch.nn and decorators, without the exporter's folders."""
    return innermost_line(node.meta.get("stack_trace") or "")


@lru_cache(4096)
def innermost_line(trace: str) -> str:
    frames = [(PureWindowsPath(path), line, code) for path, line, code in _FRAME.findall(trace)]
    if not frames:
        return ""
    outside = [frame for frame in frames if "/torch/nn/" not in frame[0].as_posix() and "(*args" not in frame[2]]
    path, line, code = (outside or frames)[-1]
    return f"{path.name}:{line}: {code}".removesuffix(": ")
