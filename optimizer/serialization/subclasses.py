"""Replaces weights that are tensor subclasses, such as torchao's, with the plain tensors inside them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from frostfold.common.errors import UnusableInput, first_line
from frostfold.graph.nodes import (
    add_placeholder,
    fake,
    inherit_origin,
    is_getitem,
    placeholders,
    results,
    subgraph,
    subgraphs,
)
from frostfold.graph.program import Program, copy_module
from frostfold.graph.tensors import is_plain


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
    """The plain tensors inside a value, each with its path of attributes."""
    if not is_traceable_wrapper_subclass(value):
        return [(name, value)]
    return [
        item for part in value.__tensor_flatten__()[0] for item in _contents(getattr(value, part), f"{name}.{part}")
    ]


def make_weights_plain(program: Program) -> None:
    """`layer.weight` becomes `layer.weight.qdata`, `layer.weight.scale` and so on."""
    weights, inputs = program.weights, placeholders(program.graph)
    wrapped = [node for node in weights if is_traceable_wrapper_subclass(program.tensors[node])]
    program.tensors |= {node: _plain(weights[node], program.tensors[node]) for node in weights.keys() - wrapped}
    if not wrapped:
        return
    as_exported, wrappers = copy_module(program.module, GraphModule)[0], {}
    for node in wrapped:
        spec, value, parts = program.inputs.pop(node), program.tensors.pop(node), []
        for path, inner in _contents(value):
            part = add_placeholder(node.name + path.replace(".", "_"), program.fakes.copy(inner), before=node)
            parts.append(part)
            program.inputs[part] = replace(spec, target=weights[node] + path)
            program.tensors[part] = _plain(weights[node] + path, inner)
        wrappers[node] = _Wrapper.of(value, iter(parts))
    _unwrap(program, program.graph, dict(wrappers))
    program.encoded_graph = None
    program.run_as_exported = lambda values: as_exported.forward(*(_value(node, wrappers, values) for node in inputs))


def _value(node: Node, wrappers: dict[Node, Any], values: dict[Node, Any]) -> Any:
    return wrappers[node].build(values) if node in wrappers else values[node]


def _plain(name: str, value: Any) -> Tensor:
    if isinstance(value, FakeTensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    classes = (kind for kind in type(value).__mro__ if kind not in torch.nn.Parameter.__mro__)
    overrides = {name for kind in classes for name in vars(kind)}
    if overrides and overrides.isdisjoint(("__torch_function__", "__torch_dispatch__")):
        value = value.as_subclass(Tensor)  # a subclass in name only
    if not is_plain(value):
        raise UnusableInput(f"Weight '{name}' is not made of dense tensors, which is all that frostfold can store.")
    # Neither file format has a place for the lazy conjugate and negative bits.
    plain: Tensor = value.detach().resolve_conj().resolve_neg()
    return plain


def _unwrap(program: Program, graph: Graph, wrappers: dict[Node, Any], *, under_autocast: bool = False) -> None:
    """Replaces each op that reads a subclass with ops on its parts. Adds their results to `wrappers` as it goes."""
    for node in list(graph.nodes):
        if wrappers.keys().isdisjoint(node.all_input_nodes):
            continue
        if node.op == "output":
            raise UnusableInput("The program, or a region in it, returns a tensor subclass. Return a plain tensor.")
        if isinstance(node.target, HigherOrderOperator):
            _pass_parts(program, node, wrappers, under_autocast)
            continue
        result = _part_read_by(node, wrappers)
        if not result and under_autocast:
            raise _lost(node, "autocast would reach the ops inside the subclass, which it does not in torch")
        result = result or _traced(program, node, wrappers)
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


def _traced(program: Program, node: Node, wrappers: dict[Node, Any]) -> Any:
    """Adds what the subclass does to its parts when this op reaches it. Returns the nodes of the result."""
    sources = (wrappers[source].nodes if source in wrappers else [source] for source in node.all_input_nodes)
    operands = list(dict.fromkeys(operand for nodes in sources for operand in nodes))
    fakes, returned = program.fakes, list[Any]()

    def run(*flat: Any) -> list[Any]:
        values = dict(zip(operands, flat, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _value(source, wrappers, values))
        returned.append(result := node.target(*args, **kwargs))  # type: ignore[operator]
        items = result if isinstance(result, (list, tuple)) else [result]
        return [inner for item in items for _, inner in _contents(item)]

    try:
        with fakes.active():
            # A tracer takes two operands that share one fake tensor for the same operand.
            examples = tree_map_only(Tensor, fakes.copy, [*map(fake, operands)])
            body = make_fx(run, tracing_mode="symbolic")(*examples).graph
    except Exception as error:
        raise _lost(node, first_line(error)) from error
    copies: dict[Any, Any] = dict(zip(placeholders(body), operands, strict=True))
    for table in body.find_nodes(op="get_attr"):
        value: Any = subgraph(table)
        if node.graph is not program.graph or not is_plain(value):
            raise _lost(node, "it makes tensors of its own")
        copies[table] = program.add_buffer(f"{node.name}{table.name}", fakes.copy(value), placeholders(node.graph)[0])
        program.tensors[copies[table]] = value
    with node.graph.inserting_before(node):
        for inner in (inner for inner in body.nodes if inner.op == "call_function"):
            copies[inner] = node.graph.node_copy(inner, copies.__getitem__)
            copies[inner].meta = {"val": fake(inner)}
            inherit_origin(copies[inner], node)
    nodes = (copies.get(result, result) for result in results(body))
    if isinstance(returned[0], (list, tuple)):
        return [_Wrapper.of(item, nodes) for item in returned[0]]
    return _Wrapper.of(returned[0], nodes)


def _pass_parts(program: Program, call: Node, wrappers: dict[Node, Any], under_autocast: bool) -> None:
    """Hands a subgraph the parts of each subclass in place of the whole.

    Its inputs take the last operands of the call: the items of the last argument if that is a list, else the arguments.
    """
    under_autocast |= call.target is torch.ops.higher_order.wrap_with_autocast and bool(call.args[2])
    is_listed = isinstance(call.args[-1], (list, tuple))
    operands: Any = call.args[-1] if is_listed else call.args
    given = [wrappers.get(operand) if isinstance(operand, Node) else None for operand in operands]
    for body in subgraphs(call):
        inside = {}
        for stand_in, wrapper in zip(reversed(placeholders(body.graph)), reversed(given), strict=False):
            if wrapper:
                parts = [add_placeholder(part.name, fake(part), before=stand_in) for part in wrapper.nodes]
                inside[stand_in] = _Wrapper.of(wrapper.like, iter(parts))
        _unwrap(program, body.graph, inside, under_autocast=under_autocast)
    spliced = [
        item for operand, each in zip(operands, given, strict=True) for item in (each.nodes if each else [operand])
    ]
    call.args = (*call.args[:-1], spliced) if is_listed else tuple(spliced)
    if not subgraphs(call) or not wrappers.keys().isdisjoint(call.all_input_nodes):
        raise _lost(call, "it is not an operand that stays the same throughout")


def _lost(node: Node, why: str) -> UnusableInput:
    return UnusableInput(f"Cannot follow a tensor subclass through '{node.name}': {why}.")
