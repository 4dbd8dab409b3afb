"""Replaces weights that are tensor subclasses, such as torchao's, with the plain tensors inside them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from frostfold.errors import UnusableInput, first_line
from frostfold.fakes import Fakes
from frostfold.nodes import add_placeholder, fake, inherit_origin, is_getitem, placeholders, results, subgraphs
from frostfold.program import Program
from frostfold.tensors import is_plain


@dataclass(frozen=True)
class _Wrapper:
    """How to put a subclass together from the nodes of its parts, each of which may be a wrapper in turn."""

    like: Any
    parts: dict[str, Any]

    @classmethod
    def of(cls, value: Any, nodes: Iterator[Node]) -> Any:
        if not is_traceable_wrapper_subclass(value):
            return next(nodes)
        return cls(value, {name: cls.of(getattr(value, name), nodes) for name in value.__tensor_flatten__()[0]})

    @property
    def nodes(self) -> list[Node]:
        return [node for part in self.parts.values() for node in (part.nodes if isinstance(part, _Wrapper) else [part])]

    def build(self, values: dict[Node, Any]) -> Any:
        parts = {name: p.build(values) if isinstance(p, _Wrapper) else values[p] for name, p in self.parts.items()}
        context = self.like.__tensor_flatten__()[1]
        return type(self.like).__tensor_unflatten__(parts, context, self.like.shape, self.like.stride())


def _contents(value: Any, name: str = "") -> list[tuple[str, Any]]:
    if not is_traceable_wrapper_subclass(value):
        return [(name, value)]
    return [
        item for part in value.__tensor_flatten__()[0] for item in _contents(getattr(value, part), f"{name}_{part}")
    ]


def make_weights_plain(program: Program) -> None:
    """`layer.weight` becomes `layer.weight_qdata`, `layer.weight_scale` and so on."""
    wrappers: dict[Node, _Wrapper] = {}
    taken = set((weights := program.weights).values())
    for node, name in weights.items():
        if not is_traceable_wrapper_subclass(value := program.tensors[node]):
            program.tensors[node] = _plain(name, value)
            continue
        parts = []
        for suffix, inner in _contents(value):
            while name + suffix in taken:
                suffix += "_"
            taken.add(name + suffix)
            parts.append(part := add_placeholder(node.name + suffix, program.fakes.copy(inner), before=node))
            program.inputs[part] = replace(program.inputs[node], target=name + suffix)
            program.tensors[part] = _plain(name + suffix, inner)
        wrappers[node] = _Wrapper.of(value, iter(parts))
        del program.inputs[node], program.tensors[node]
    if wrappers:
        _unwrap(program.graph, wrappers, program.fakes)
        program.encoded_graph = None


def _plain(name: str, value: Any) -> Tensor:
    if isinstance(value, FakeTensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    hooks = (getattr(type(value), hook, None) for hook in ("__torch_function__", "__torch_dispatch__"))
    if type(value) is not Tensor and all(
        getattr(hook, "__module__", None) in ("torch._tensor", None) for hook in hooks
    ):
        value = value.as_subclass(Tensor)
    if not is_plain(value):
        raise UnusableInput(f"Weight '{name}' is not made of dense tensors, which is all that frostfold can store.")
    # Neither file format has a place for the lazy conjugate and negative bits.
    plain: Tensor = value.detach().resolve_conj().resolve_neg()
    return plain


def _unwrap(graph: Graph, wrappers: dict[Node, Any], fakes: Fakes) -> None:
    """`wrappers` comes to hold every value that is a subclass, or a list with some."""
    for node in list(graph.nodes):
        if wrappers.keys().isdisjoint(node.all_input_nodes):
            continue
        if node.op == "output":
            raise UnusableInput("The program returns a tensor subclass, which frostfold cannot store.")
        if isinstance(node.target, HigherOrderOperator):
            _pass_parts(node, wrappers, fakes)
            continue
        result = _part_read_by(node, wrappers) or _traced(node, wrappers, fakes)
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
        wrappers[node] = result
    for node in reversed(wrappers):
        graph.erase_node(node)


def _part_read_by(node: Node, wrappers: dict[Node, Any]) -> Any:
    source: Any = node.args[0] if node.args else None
    if is_getitem(node):
        return operator.getitem(wrappers[source], node.args[1])
    is_access = str(node.target).startswith("export.access_subclass_inner_tensor")
    return wrappers[source].parts.get(node.args[1]) if is_access else None


def _traced(node: Node, wrappers: dict[Node, Any], fakes: Fakes) -> Any:
    """Adds what the subclass does to its parts when this op reaches it. Returns the nodes of the result."""
    sources = (wrappers[source].nodes if source in wrappers else [source] for source in node.all_input_nodes)
    operands = list(dict.fromkeys(operand for nodes in sources for operand in nodes))
    returned: list[Any] = []

    def run(*flat: Any) -> list[Any]:
        values = dict(zip(operands, flat, strict=True))
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda n: wrappers[n].build(values) if n in wrappers else values[n]
        )
        returned.append(result := node.target(*args, **kwargs))  # type: ignore[operator]
        items = result if isinstance(result, (list, tuple)) else [result]
        return [inner for item in items for _, inner in _contents(item)]

    try:
        with fakes.active():
            # A tracer takes two operands that share one fake tensor for the same operand.
            body = make_fx(run, tracing_mode="symbolic")(
                *tree_map_only(Tensor, fakes.copy, [*map(fake, operands)])
            ).graph
        if body.find_nodes(op="get_attr"):
            raise ValueError("it makes tensors of its own")
    except Exception as error:
        raise UnusableInput(f"Cannot follow a tensor subclass through '{node.name}': {first_line(error)}") from error
    copies: dict[Any, Any] = dict(zip(placeholders(body), operands, strict=True))
    with node.graph.inserting_before(node):
        for inner in (inner for inner in body.nodes if inner.op == "call_function"):
            copies[inner] = node.graph.node_copy(inner, copies.__getitem__)
            copies[inner].meta = {"val": fake(inner)}
            inherit_origin(copies[inner], node)
    nodes = (copies.get(result, result) for result in results(body))
    if isinstance(returned[0], (list, tuple)):
        return [_Wrapper.of(item, nodes) for item in returned[0]]
    return _Wrapper.of(returned[0], nodes)


def _pass_parts(call: Node, wrappers: dict[Node, Any], fakes: Fakes) -> None:
    """The inputs of a body take the last operands of its call, which are listed in its last argument or as its last."""
    is_listed = isinstance(call.args[-1], (list, tuple))
    operands: Any = call.args[-1] if is_listed else call.args
    given = [wrappers.get(operand) if isinstance(operand, Node) else None for operand in operands]
    for body in subgraphs(call):
        inside = {}
        for stand_in, wrapper in zip(reversed(placeholders(body.graph)), reversed(given), strict=False):
            if wrapper:
                parts = [add_placeholder(part.name, fake(part), before=stand_in) for part in wrapper.nodes]
                inside[stand_in] = _Wrapper.of(wrapper.like, iter(parts))
        _unwrap(body.graph, inside, fakes)
    spliced = [
        item for operand, each in zip(operands, given, strict=True) for item in (each.nodes if each else [operand])
    ]
    call.args = (*call.args[:-1], spliced) if is_listed else tuple(spliced)
    if not subgraphs(call) or not wrappers.keys().isdisjoint(call.all_input_nodes):
        raise UnusableInput(f"Cannot follow a tensor subclass through '{call.name}'.")
