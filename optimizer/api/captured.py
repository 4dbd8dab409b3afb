"""A graph from Dynamo, whose arguments are weights, inputs, sizes and floats alike, as a module to export."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from frostfold.graph.nodes import expression, placeholders


class Captured:
    """What each of the graph's arguments is, by position."""

    def __init__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> None:
        self.graph = graph
        nodes = placeholders(graph.graph)
        self.fakes = [node.meta["example_value"] for node in nodes]
        self.floats = [position for position, node in enumerate(nodes) if _is_wrapped_float(node)]
        self.weights = [position for position, node in enumerate(nodes) if _is_weight(node, example_inputs[position])]
        self.parameters = [position for position in self.weights if isinstance(example_inputs[position], nn.Parameter)]
        axes = {
            expression(size): (position, axis)
            for position, fake in enumerate(self.fakes)
            for axis, size in enumerate(fake.shape if isinstance(fake, Tensor) else ())
            if isinstance(size, torch.SymInt)
        }
        #: For an int that is a tensor's size: that tensor and the axis. Export would not know them to be equal.
        self.sizes = {
            position: axes[expression(fake)]
            for position, fake in enumerate(self.fakes)
            if isinstance(fake, torch.SymInt) and expression(fake) in axes
        }

    @property
    def needs_autograd(self) -> bool:
        """Whether it records gradients, or leaves their recording switched. Dynamo guards on all that decides this."""
        nodes = [node for node in self.graph.graph.nodes if node.op != "placeholder"]
        values = tree_leaves([node.meta.get("example_value") for node in nodes])
        switches = [node.args[0] for node in nodes if node.target is torch._C._set_grad_enabled]
        is_left_switched = bool(switches) and switches[-1] != torch.is_grad_enabled()
        return is_left_switched or any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


def _is_wrapped_float(node: Node) -> bool:
    """With dynamic shapes, Dynamo passes a float as a tensor, and the graph starts by reading it out."""
    is_wrapped = node.meta["grapharg"].pass_arg_as_tensor
    return bool(is_wrapped) and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _is_weight(node: Node, example: Any) -> bool:
    is_in_module = isinstance(example, nn.Parameter) or "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    return is_in_module and all(isinstance(size, int) for size in node.meta["example_value"].shape)


@dataclass(frozen=True)
class _Float:
    """Export takes what a real tensor's `item` returns for unknown, and most ops need their floats known."""

    value: float

    def item(self) -> float:
        return self.value


class CapturedModule(nn.Module):
    """It holds views of the weights, which follow each write, and leave the weights themselves free to go."""

    def __init__(self, captured: Captured, weights: Collection[int], args: Sequence[Any]) -> None:
        super().__init__()
        self._captured = captured
        self._floats = {position: _Float(args[position].item()) for position in captured.floats}
        self._names = {position: f"weight_{position}" for position in sorted(weights)}
        self._sources = {position: weakref.ref(args[position]) for position in weights}
        known = {*weights, *captured.floats, *captured.sizes}
        self._inputs = [position for position in range(len(args)) if position not in known]
        for position in self._names:
            self._hold(position, args[position])

    def forward(self, *inputs: Any) -> Any:
        values: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True)) | self._floats
        values |= {position: getattr(self, name) for position, name in self._names.items()}
        values |= {position: values[tensor].size(axis) for position, (tensor, axis) in self._captured.sizes.items()}
        return self._captured.graph.forward(*(values[position] for position in range(len(values))))

    def inputs_among(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(args[position] for position in self._inputs)

    def dynamic_shapes(self) -> Any:
        def dynamic(fake: Any) -> Any:
            if isinstance(fake, Tensor):
                return {axis: Dim.AUTO for axis, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)}
            return Dim.AUTO if isinstance(fake, torch.SymInt) else None

        shapes = tuple(dynamic(self._captured.fakes[position]) for position in self._inputs)
        return (shapes,) if any(shapes) else None

    def positions_of(self, names: Collection[str]) -> set[int]:
        return {position for position, name in self._names.items() if name in names}

    def follow(self, args: Sequence[Any]) -> set[int]:
        """Takes up weights that were given new memory, and returns those that are other tensors altogether."""
        replaced = set()
        for position, name in self._names.items():
            if self._sources[position]() is not args[position]:
                replaced.add(position)
            elif not args[position].is_set_to(getattr(self, name)):
                self._hold(position, args[position])
        return replaced

    def _hold(self, position: int, weight: Tensor) -> None:
        if isinstance(weight, nn.Parameter):
            self.register_parameter(self._names[position], nn.Parameter(weight.detach(), requires_grad=False))
        else:
            self.register_buffer(self._names[position], weight.detach())
