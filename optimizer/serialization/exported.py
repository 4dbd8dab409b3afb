"""Converts between `Program` and torch's `ExportedProgram`."""

from dataclasses import replace
from typing import Any

import torch
from torch._export.verifier import load_verifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from frostfold.graph import marks, pytrees
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import fake, is_tensor, placeholders, walk
from frostfold.graph.objects import PickledObject
from frostfold.graph.program import WEIGHT_KINDS, Interface, Program, copy_module
from frostfold.serialization.placement import brought_to_cpu, on_own_device
from frostfold.serialization.subclasses import make_weights_plain


def from_exported(exported: ExportedProgram) -> Program:
    """A program on the CPU shares the tensors of `exported`, and nothing else."""
    module, _ = copy_module(exported.graph_module)
    inputs = dict(zip(placeholders(module.graph), exported.graph_signature.input_specs, strict=True))
    stored = exported.constants | exported.state_dict
    call: Any = exported.module_call_graph[0].signature
    interface = Interface(
        call.in_spec,
        call.out_spec,
        call.forward_arg_names,
        dict(exported.range_constraints),
        list(exported._guards_code),
        exported.example_inputs,
        module_names=tuple(entry.fqn for entry in exported.module_call_graph[1:]),
    )
    tensors = {node: stored[str(spec.target)] for node, spec in inputs.items() if spec.kind in WEIGHT_KINDS}
    outputs = list(exported.graph_signature.output_specs)
    dialects = [verifier.dialect for verifier in exported.verifiers]
    program = Program(module, inputs, outputs, tensors, interface, Fakes(module.graph), dialects)
    for node, spec in inputs.items():
        if spec.kind is InputKind.CUSTOM_OBJ:
            program.objects[node] = PickledObject.of(stored[str(spec.target)])
    make_weights_plain(program)
    is_on_cpu = all(fake(node).device.type == "cpu" for node in walk(module.graph) if is_tensor(node))
    return program if is_on_cpu else brought_to_cpu(program)


def to_exported(program: Program) -> ExportedProgram:
    """On the program's own device. On the CPU, it shares the program's tensors."""
    program = on_own_device(program)
    module, _ = copy_module(program.module, GraphModule)
    for node in walk(module.graph):
        if marks.DEVICE_OVERRIDE.is_on(node):
            marks.DEVICE_OVERRIDE.remove(node)
        # Torch's tracers would take two inputs that share one fake tensor for the same input.
        node.meta["val"] = tree_map_only(torch.Tensor, program.fakes.copy, fake(node))
    state: dict[str, Any] = {}
    constants = {str(program.inputs[node].target): pickled.open() for node, pickled in program.objects.items()}
    for node, name in program.weights.items():
        spec, tensor = program.inputs[node], program.tensors[node]
        if spec.kind is InputKind.PARAMETER:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        (state if program.is_in_state_dict(node) else constants)[name] = tensor
    interface = program.interface
    in_spec, out_spec = (pytrees.decode(spec, builtin_only=True) for spec in (interface.in_spec, interface.out_spec))
    call = ModuleCallSignature([], [], in_spec, out_spec, interface.argument_names)
    exported = ExportedProgram(
        module,
        module.graph,
        replace(program, module=module, inputs=_by_position(program, module)).signature(),
        state,
        interface.ranges,
        [ModuleCallEntry("", call), *map(ModuleCallEntry, interface.module_names)],
        interface.example,
        constants,
        verifiers=[load_verifier(dialect) for dialect in program.dialects],
    )
    exported._guards_code = list(interface.guards)
    return exported


def _by_position(program: Program, module: GraphModule) -> dict[Any, InputSpec]:
    specs = (program.inputs[node] for node in placeholders(program.graph))
    return dict(zip(placeholders(module.graph), specs, strict=True))
