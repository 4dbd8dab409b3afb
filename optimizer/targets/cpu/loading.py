"""What a file cannot hold, done at load: weights packed for this processor, and clamps fused where that is safe."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects
from frostfold.analysis.finite import finite_values
from frostfold.nodes import arguments, aten, example_shape, fake, is_static, operand, packet, shape
from frostfold.passes.in_place import can_overwrite
from frostfold.program import Program
from frostfold.sizes import MIB
from frostfold.targets.cpu import kernels
from frostfold.targets.cpu.epilogues import CONVS, KERNELS, with_activation
from frostfold.targets.cpu.kernels import PLAIN, mkldnn
from frostfold.targets.cpu.lowering import AT_LOAD
from frostfold.tensors import clone_together

#: The largest length of an input for which `fuse_clamps` assumes that no value overflows.
_LARGEST_ORDINARY = 1e9
_CONV_GEOMETRY = ("padding", "output_padding", "stride", "dilation", "groups")
#: Marks a packed weight that holds a NaN or an infinity.
_NOT_FINITE = "frostfold_not_finite"


def pack_weights(program: Program) -> dict[Node, Tensor]:
    """Point each kernel at a packed weight, and drop the originals that nothing else reads."""
    layers = [node for node in program.graph.nodes if packet(node) in KERNELS or _planned_kernel(node)]
    if not layers:
        return {}
    volatile = Effects(program).volatile
    packed: dict[Node, Tensor] = {}
    by_recipe: dict[Any, list[Node]] = {}
    for node in layers:
        weight = arguments(node)["weight" if _planned_kernel(node) else "W"]
        if weight not in program.tensors or weight in volatile or program.tensors[weight].dtype != torch.float32:
            continue
        pack, *recipe = _recipe(node)
        key = (weight, pack, repr(recipe))
        if key not in by_recipe:
            tensor = program.tensors[weight]
            values = pack(tensor, *recipe)
            by_recipe[key] = [
                _stand_in(program, weight, value, packed)
                for value in (values if isinstance(values, tuple) else [values])
            ]
            if not math.isfinite(tensor.sum()):
                by_recipe[key][0].meta[_NOT_FINITE] = True
        _use_packed(node, weight, by_recipe[key])
        if not weight.users:
            program.remove_weight(weight)
    _write_into_residuals(program)
    _keep_freed_memory()
    _release_mapping(program, volatile, packed)
    return packed


def _planned_kernel(node: Node) -> str | None:
    """The kernel that was chosen for an `aten.linear`, if this build of torch has it."""
    planned = node.meta.get("custom", {}).get(AT_LOAD) if node.target is aten.linear.default else None
    has_it = torch.backends.mkldnn.is_available() and (
        planned != kernels.MKL_PACKED or torch.backends.mkl.is_available()
    )
    return planned if has_it else None


def _recipe(node: Node) -> tuple[Any, ...]:
    source, given = operand(node), arguments(node)
    if packet(node) in CONVS:
        return kernels.pack_conv, tuple(given[name] for name in _CONV_GEOMETRY if name in given), example_shape(source)
    rows = math.prod(example_shape(source)[:-1])
    if _planned_kernel(node) == kernels.MKL_PACKED and is_static(shape(source)):
        return kernels.pack_for_mkl, rows
    return kernels.pack_linear, rows, not is_static(shape(source))


def _stand_in(program: Program, weight: Node, value: Tensor, packed: dict[Node, Tensor]) -> Node:
    with program.graph.inserting_before(weight):
        node = program.graph.placeholder(f"{weight.name}_packed")
    node.meta["val"] = fake(weight)
    program.inputs[node] = InputSpec(InputKind.CUSTOM_OBJ, TensorArgument(node.name), node.name)
    packed[node] = value
    return node


def _use_packed(node: Node, weight: Node, stand_ins: list[Node]) -> None:
    if packet(node) in KERNELS:
        node.update_arg(list(arguments(node)).index("W"), stand_ins[0])
        return
    source, bias = operand(node), arguments(node)["bias"]
    if len(stand_ins) == 2:
        rows = math.prod(example_shape(source)[:-1])
        node.target, node.args = kernels.mkl._mkl_linear.default, (source, *stand_ins, bias, rows)
    else:
        node.target, node.args = mkldnn._linear_pointwise.default, (source, stand_ins[0], bias, *PLAIN)
    node.kwargs = {}


def _write_into_residuals(program: Program) -> None:
    """A conv that adds into a spent residual saves a tensor's worth of memory traffic."""
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    adding = (node for node in position if packet(node) in CONVS and arguments(node).get("binary_attr") == "add")
    for node in [node for node in adding if can_overwrite(node, operand(node, 1), position)]:
        source, residual, *rest = node.args
        node.target, node.args = mkldnn._convolution_pointwise_.binary, (residual, source, *rest)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each call then faults its activations in again.

    It raises that threshold to the largest block freed so far, up to 32 MiB, so free one of nearly that size.
    """
    torch.empty(31 * MIB, dtype=torch.uint8)


def _release_mapping(program: Program, volatile: set[Node], packed: Mapping[Node, Tensor]) -> None:
    """Packing has paged the file in, and one tensor that still maps it would keep it all resident."""
    rest = [node for node in program.tensors if node not in volatile]
    if 2 * sum(fake(node).numel() for node in packed) > sum(fake(node).numel() for node in rest):
        program.tensors |= clone_together({node: program.tensors[node] for node in rest})


def is_ordinary(value: Tensor) -> bool:
    return float(torch.linalg.vector_norm(value)) < _LARGEST_ORDINARY if value.is_floating_point() else True


def _clamp(node: Node) -> tuple[Any, ...] | None:
    name = packet(node).__name__.rstrip("_") if isinstance(node.target, torch._ops.OpOverload) else None
    if name in ("relu", "hardsigmoid"):
        return name, [None], ""
    if name not in ("relu6", "hardtanh", "clamp"):
        return None
    bounds = [0, 6] if name == "relu6" else list(arguments(node).values())[1:]
    is_range = all(isinstance(bound, (int, float)) for bound in bounds) and bounds[0] < bounds[1]
    return ("hardtanh", [float(bound) for bound in bounds], "") if is_range else None


def fuse_clamps(program: Program, packed: Mapping[Node, Tensor]) -> bool:
    """Fuse the activations that would hide a NaN, where none can arise while every input `is_ordinary`."""
    clamps = {node: clamp for node in program.graph.nodes if (clamp := _clamp(node))}
    if not clamps:
        return False
    volatile = Effects(program).volatile
    sound = [
        node for node, tensor in program.tensors.items() if node not in volatile and math.isfinite(abs(tensor.sum()))
    ]
    sound += [node for node in packed if _NOT_FINITE not in node.meta]
    finite = finite_values(program.graph, [*sound, *program.user_inputs])
    changed = False
    for node, clamp in clamps.items():
        kernel = operand(node)
        while len(kernel.users) == 1 and packet(kernel) in ops.PERMUTES | ops.RESHAPES | {aten.slice}:
            kernel = operand(kernel)
        args = with_activation(kernel, clamp) if kernel in finite and len(kernel.users) == 1 else None
        if args is not None:
            kernel.args, changed = args, True
            node.replace_all_uses_with(operand(node))
            program.graph.erase_node(node)
    return changed
