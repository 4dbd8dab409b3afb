"""Takes a `Program` from its own device to the CPU, where frostfold works on it, and back to run it."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import is_available, require_device
from frostfold.graph.nodes import placeholders
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_together, has_data
from frostfold.serialization import serde


def _rebuilt(program: Program, *, in_place: bool) -> tuple[Program, dict[Any, Tensor]]:
    """The graph by way of its JSON, where devices are plain text, and the tensors that belong to its placeholders."""
    document = {"graph_module": serde.encode_graph(program), "range_constraints": serde.encode_ranges(program)}
    document["graph_module"]["module_call_graph"] = [{"signature": {"in_spec": "", "out_spec": ""}}]
    decoded = serde.decode(document, in_place=in_place)
    interface = replace(program.interface, ranges=decoded.interface.ranges)
    rebuilt = replace(
        program,
        module=decoded.module,
        inputs=decoded.inputs,
        fakes=decoded.fakes,
        device=decoded.device,
        interface=interface,
        run_as_exported=None,
        objects={
            new: program.objects[old]
            for new, old in zip(decoded.inputs, placeholders(program.graph), strict=True)
            if old in program.objects
        },
    )
    return rebuilt, {new: program.tensors[old] for new, old in zip(rebuilt.weights, program.weights, strict=True)}


def brought_to_cpu(program: Program) -> Program:
    rebuilt, tensors = _rebuilt(program, in_place=False)
    rebuilt.tensors = tensors | clone_together({node: t for node, t in tensors.items() if has_data(t)}, "cpu")
    example = tree_map_only(Tensor, lambda value: value.cpu() if has_data(value) else value, program.interface.example)
    rebuilt.interface = replace(rebuilt.interface, example=example)
    return rebuilt


def on_own_device(program: Program) -> Program:
    """The result is for running: its graph names real devices."""
    if program.device == "cpu":
        return program
    require_device(program.device)
    rebuilt, tensors = _rebuilt(program, in_place=True)
    rebuilt.tensors = {}
    for device in {node.meta["val"].device for node in tensors}:
        here = {node: tensor for node, tensor in tensors.items() if node.meta["val"].device == device}
        rebuilt.tensors |= clone_together(here, str(device))
    rebuilt.interface = replace(rebuilt.interface, example=example_on_own_device(program))
    return rebuilt


def inputs_on_own_device(program: Program, flat: list[Any]) -> list[Any]:
    if program.device == "cpu":
        return flat
    pairs = zip(program.user_inputs, flat, strict=True)
    return [value.to(program.device_of(node)) if isinstance(value, Tensor) else value for node, value in pairs]


def example_on_own_device(program: Program) -> Any:
    example = program.interface.example
    if example is None or program.device == "cpu" or not is_available(program.device):
        return example
    calling = CallingConvention(program)
    return calling.unflatten_inputs(inputs_on_own_device(program, calling.flatten(*example)), builtin_only=True)
