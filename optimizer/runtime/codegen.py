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
from frostfold.runtime.provider import Region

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
#: Makes a function from the values of the nodes that it neither takes nor computes, and from what runs each region.
Binder = Callable[[Mapping[Any, Any]], Function]


def compile_graph(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Any], callees: Mapping[Node, Any]) -> Binder:
    return compile_steps(list(graph.nodes), inputs, outputs, callees)


def run_in_torch(region: Region, callees: Mapping[Node, Any] | None = None) -> Binder:
    """The region op by op, to be bound to its weights."""
    return compile_steps(region.nodes, region.inputs, region.outputs, callees or {})


def compile_steps(
    steps: Sequence[Node | Region], inputs: Sequence[Node], outputs: Sequence[Any], callees: Mapping[Node, Any]
) -> Binder:
    """`callees` replaces the op of some nodes.

    No text from the model enters the source: literals are passed by reference.
    """
    scope: dict[str, Any] = {}
    names: dict[Node | Region, str] = {}

    def refer(value: Any) -> str:
        if isinstance(value, (Node, Region)):
            return names.setdefault(value, f"v{len(names)}")
        if isinstance(value, (list, tuple)) and nodes_in(value):
            items = "".join(f"{refer(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        name = f"c{len(scope)}"
        scope[name] = list(value) if isinstance(value, list) else value
        return name

    def statement(step: Node | Region) -> str:
        if isinstance(step, Region):
            return f"[{', '.join(map(refer, step.outputs))}] = {refer(step)}({', '.join(map(refer, step.inputs))})"
        given = [*map(refer, step.args), *(f"{key}={refer(value)}" for key, value in step.kwargs.items())]
        if step.target is operator.getitem:
            return f"{refer(step)} = {given[0]}[{given[1]}]"
        return f"{refer(step)} = {refer(callees.get(step) or callee_of(step))}({', '.join(given)})"

    for node in (step for step in steps if isinstance(step, Node) and step.op == "get_attr"):
        inner = subgraph(node)
        scope[refer(node)] = copy_module(inner, GraphModule)[0] if isinstance(inner, GraphModule) else inner

    calls = [step for step in steps if isinstance(step, Region) or step.op == "call_function"]
    last_use = {value: step for step in calls for value in (*_read_by(step), *_made_by(step))}
    temporaries = {value for step in calls for value in _made_by(step)}.difference(nodes_in(outputs))
    lines = [f"def run({', '.join(map(refer, inputs))}):"]
    for step in calls:
        lines.append(f"    {statement(step)}")
        touched = (*_read_by(step), *_made_by(step))
        if spent := [refer(value) for value in touched if value in temporaries and last_use[value] is step]:
            lines.append(f"    del {', '.join(spent)}")
    lines.append(f"    return [{', '.join(map(refer, outputs))}]")
    exec(compile("\n".join(lines), "<frostfold>", "exec"), scope)
    code = scope.pop("run").__code__
    return lambda values: FunctionType(code, scope | {names[key]: values[key] for key in names.keys() & values.keys()})


def _read_by(step: Node | Region) -> list[Node]:
    return step.inputs if isinstance(step, Region) else step.all_input_nodes


def _made_by(step: Node | Region) -> list[Node]:
    return step.outputs if isinstance(step, Region) else [step]


def callee_of(node: Node) -> Any:
    op = node.target
    if not isinstance(op, OpOverload):
        return op
    has_tensor_first = bool(node.args) and isinstance(node.args[0], (Node, list)) and "self" not in node.kwargs
    if op in _BINDINGS and has_tensor_first:
        return _BINDINGS[op]
    return op._op if type(op) is OpOverload else op
