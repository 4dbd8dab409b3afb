"""Takes a `Program` from its own device to the CPU, where frostfold works on it, and back to run it.

`files.devices` does the same to a graph's JSON, which can name a device that this machine cannot even fake.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map_only

from frostfold.files.devices import device_name, main_device
from frostfold.graph import marks
from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import is_available, require_device
from frostfold.graph.fake_mode import fake_tensor
from frostfold.graph.nodes import fake, is_tensor, walk
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_together, has_data


def brought_to_cpu(program: Program) -> Program:
    """A copy of a program whose graph names its real devices. Nodes that are not on the main one get a mark."""
    moved = program.copy()
    places = {node: place for node in walk(moved.graph) if (place := _device_of(node))}
    moved.device = main_device(Counter(places.values()))
    for node, place in places.items():
        if place != moved.device:
            marks.DEVICE_OVERRIDE.set(node, place)
    _move(moved.graph, lambda node: "cpu")
    moved.tensors |= clone_together({node: tensor for node, tensor in moved.tensors.items() if has_data(tensor)}, "cpu")
    example = tree_map_only(Tensor, lambda value: value.cpu() if has_data(value) else value, moved.interface.example)
    moved.interface = replace(moved.interface, example=example)
    return moved


def on_own_device(program: Program) -> Program:
    """The result is for running: its graph names real devices, and its weights are on them."""
    if program.device == "cpu":
        return program
    require_device(program.device)
    moved = with_own_devices(program)
    for device in set(map(moved.device_of, moved.tensors)):
        there = {node: tensor for node, tensor in moved.tensors.items() if moved.device_of(node) == device}
        moved.tensors |= clone_together(there, device)
    moved.interface = replace(moved.interface, example=example_on_own_device(program))
    return moved


def with_own_devices(program: Program) -> Program:
    """A copy whose graph names real devices. Its weights stay where they are."""
    moved = program.copy()
    spell_out_devices(moved.graph)
    _move(moved.graph, moved.device_of)
    return moved


def spell_out_devices(graph: Graph) -> None:
    """Gives a device argument to each op that makes a tensor from none, and would otherwise make it on the CPU."""
    for node in walk(graph):
        if isinstance(node.target, OpOverload) and not any(map(is_tensor, node.all_input_nodes)):
            takes_device = any(each.name == "device" and each.kwarg_only for each in node.target._schema.arguments)
            if takes_device and node.kwargs.get("device") is None:
                node.update_kwarg("device", torch.device("cpu"))


def _device_of(node: Node) -> str | None:
    """That of its first result, or else of its first device argument."""
    results = [value.device for value in tree_leaves(fake(node)) if isinstance(value, Tensor)]
    given = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, torch.device)]
    return next((device_name(device.type, device.index) for device in results + given), None)


def _move(graph: Graph, device_of: Callable[[Node], str]) -> None:
    for node in walk(graph):
        _move_node(node, torch.device(device_of(node)))


def _move_node(node: Node, device: torch.device) -> None:
    def moved_value(like: Any) -> Tensor:
        sizes, strides = like.shape, like.stride()
        return fake_tensor(like.fake_mode, sizes, strides, like.dtype, device, requires_grad=like.requires_grad)

    def moved_argument(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    if "val" in node.meta:
        node.meta["val"] = tree_map_only(Tensor, moved_value, fake(node))
    node.args, node.kwargs = map_aggregate(node.args, moved_argument), map_aggregate(node.kwargs, moved_argument)


def inputs_on_own_device(program: Program, flat: list[Any]) -> list[Any]:
    if program.device == "cpu":
        return flat
    pairs = zip(program.user_inputs, flat, strict=True)
    return [value.to(program.device_of(node)) if isinstance(value, Tensor) else value for node, value in pairs]


def example_on_own_device(program: Program) -> Any:
    """It stays on the CPU if this machine lacks the device."""
    example = program.interface.example
    if example is None or program.device == "cpu" or not is_available(program.device):
        return example
    calling = CallingConvention(program)
    return calling.unflatten_inputs(inputs_on_own_device(program, calling.flatten(*example)), builtin_only=True)
