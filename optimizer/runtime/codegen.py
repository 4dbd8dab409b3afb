"""Turns a graph into one flat Python function that spends as little as it can between kernels."""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from frostfold.graph.nodes import aten, nodes_in, subgraph
from frostfold.graph.program import copy_module

_functional: Any = torch._C._nn
# Torch's hand-written bindings parse arguments in half the time that `torch.ops` needs. These mean the same.
_BINDINGS: dict[Any, Any] = {
    aten.reshape.default: torch.reshape,
    aten.view.default: torch.Tensor.view,
    aten.permute.default: torch.permute,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.select.int: torch.select,
    aten.narrow.default: torch.narrow,
    aten.split_with_sizes.default: torch.split_with_sizes,
    aten.contiguous.default: torch.Tensor.contiguous,
    aten.sym_size.int: torch.Tensor.size,
    aten.add.Tensor: torch.add,
    aten.add_.Tensor: torch.Tensor.add_,
    aten.mul.Tensor: torch.mul,
    aten.mul_.Tensor: torch.Tensor.mul_,
    aten.addcmul.default: torch.addcmul,
    aten.addcmul_.default: torch.Tensor.addcmul_,
    aten.relu.default: torch.relu,
    aten.relu_.default: torch.relu_,
    aten.cat.default: torch.cat,
    aten.matmul.default: torch.matmul,
    aten.layer_norm.default: torch.layer_norm,
    aten.rms_norm.default: torch.rms_norm,
    aten.gelu.default: _functional.gelu,
    aten.linear.default: _functional.linear,
    aten.scaled_dot_product_attention.default: _functional.scaled_dot_product_attention,
}


Function = Callable[..., list[Any]]


def compile_graph(
    graph: Graph, inputs: Sequence[Node], outputs: Sequence[Any], callees: Mapping[Node, Any]
) -> Callable[[Mapping[Node, Any]], Function]:
    """Returns what makes a function of `inputs` from the values of the other placeholders.

    `callees` replaces the op of some nodes. No text from the model enters the source: literals are passed by reference.
    """
    scope: dict[str, Any] = {}
    names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}

    def refer(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, (list, tuple)) and nodes_in(value):
            items = "".join(f"{refer(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        name = f"c{len(scope)}"
        scope[name] = list(value) if isinstance(value, list) else value
        return name

    for node in graph.nodes:
        if node.op == "get_attr":
            inner = subgraph(node)
            scope[names[node]] = copy_module(inner, GraphModule)[0] if isinstance(inner, GraphModule) else inner
    calls = [node for node in graph.nodes if node.op == "call_function"]
    last_reader = {source: node for node in calls for source in (node, *node.all_input_nodes)}
    temporaries = set(calls).difference(nodes_in(outputs))

    lines = [f"def run({', '.join(map(refer, inputs))}):"]
    for node in calls:
        given = list(map(refer, node.args))
        given += [f"{key}={refer(value)}" for key, value in node.kwargs.items()]
        call = (
            f"{given[0]}[{given[1]}]"
            if node.target is operator.getitem
            else f"{refer(callees.get(node) or _callee(node))}({', '.join(given)})"
        )
        lines.append(f"    {names[node]} = {call}")
        if spent := [names[v] for v in (*node.all_input_nodes, node) if v in temporaries and last_reader[v] is node]:
            lines.append(f"    del {', '.join(spent)}")
    lines.append(f"    return [{', '.join(map(refer, outputs))}]")
    exec(compile("\n".join(lines), "<frostfold>", "exec"), scope)
    code = scope.pop("run").__code__
    return lambda values: FunctionType(code, scope | {names[node]: value for node, value in values.items()})


def _callee(node: Node) -> Any:
    op = node.target
    if not isinstance(op, OpOverload):
        return op
    has_tensor_first = bool(node.args) and isinstance(node.args[0], (Node, list)) and "self" not in node.kwargs
    if op in _BINDINGS and has_tensor_first:
        return _BINDINGS[op]
    return op._op if type(op) is OpOverload else op
