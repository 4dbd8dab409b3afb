"""What a file cannot hold, done at load: weights packed for this processor, and clamps fused where that is safe."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import volatile_values
from frostfold.analysis.finite import finite_values
from frostfold.analysis.liveness import can_overwrite
from frostfold.common.sizes import MIB
from frostfold.graph import marks
from frostfold.graph.nodes import (
    add_placeholder,
    arguments,
    aten,
    dtype,
    example_shape,
    fake,
    is_static,
    operand,
    packet,
    shape,
)
from frostfold.graph.program import Program
from frostfold.runtime.onednn import kernels
from frostfold.runtime.onednn.epilogues import CONVS, KERNELS, with_activation
from frostfold.runtime.onednn.kernels import PLAIN, mkldnn

#: The largest length of an input for which `fuse_clamps` assumes that no value overflows.
_LARGEST_ORDINARY = 1e9
_PACKABLE = (torch.float32, torch.bfloat16, torch.float16)
_CONV_GEOMETRY = ("padding", "output_padding", "stride", "dilation", "groups")

#: How to pack one weight: the placeholders of the results, the function, and its further arguments.
Packing = tuple[list[Node], Callable[..., Any], tuple[Any, ...]]


def plan_packing(program: Program) -> dict[Node, list[Packing]]:
    """Point each kernel at a placeholder for its packed weight. Returns how to pack each weight."""
    layers = [node for node in program.graph.nodes if packet(node) in KERNELS or _planned_kernel(node)]
    if not layers or program.device != "cpu":
        return {}
    volatile = volatile_values(program)
    packings: dict[Node, list[Packing]] = {}
    for node in layers:
        weight = arguments(node)["weight" if _planned_kernel(node) else "W"]
        if (
            not program.is_weight(weight)
            or weight in volatile
            or not fake(weight).is_cpu
            or dtype(weight) not in _PACKABLE
        ):
            continue
        function, settings = _recipe(node)
        known = packings.setdefault(weight, [])
        stand_ins = next((packing[0] for packing in known if packing[1:] == (function, settings)), None)
        if stand_ins is None:
            stand_ins = [_stand_in(program, weight) for _ in range(2 if function is kernels.pack_for_mkl else 1)]
            known.append((stand_ins, function, settings))
        _use_packed(node, stand_ins)
    _write_into_residuals(program)
    return packings


def pack(weight: Tensor, packings: list[Packing]) -> dict[Node, Tensor]:
    packed: dict[Node, Tensor] = {}
    for stand_ins, function, settings in packings:
        values = function(weight, *settings)
        packed.update(zip(stand_ins, values if isinstance(values, tuple) else [values], strict=True))
    return packed


def pack_later(weight: Tensor, packings: list[Packing]) -> dict[Node, Any]:
    """Values that only the ops from `packing_callees` can take."""
    return {node: partial(pack, weight, [packing]) for packing in packings for node in packing[0]}


def packing_callees(packings: dict[Node, list[Packing]]) -> dict[Node, Any]:
    stand_ins = {node for known in packings.values() for packing in known for node in packing[0]}

    def call(reader: Any, *args: Any, **kwargs: Any) -> Any:
        packed = next(arg for arg in args if isinstance(arg, partial))()
        given = zip(reader.args, args, strict=True)
        return reader.target(*(packed[node] if isinstance(arg, partial) else arg for node, arg in given), **kwargs)

    return {reader: partial(call, reader) for node in stand_ins for reader in node.users}


def _planned_kernel(node: Node) -> str | None:
    """The kernel that was chosen for an `aten.linear`, if this build of torch has it."""
    planned = marks.PACKED_KERNEL.get(node) if node.target is aten.linear.default else None
    has_it = (
        planned
        and kernels.has_onednn(dtype(node))
        and (planned != kernels.MKL_PACKED or torch.backends.mkl.is_available())
    )
    return planned if has_it else None


def _recipe(node: Node) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    source, given = operand(node), arguments(node)
    if packet(node) in CONVS:
        geometry = tuple(given[name] for name in _CONV_GEOMETRY if name in given)
        return kernels.pack_conv, (geometry, example_shape(source))
    rows = math.prod(example_shape(source)[:-1])
    if _planned_kernel(node) == kernels.MKL_PACKED and is_static(shape(source)):
        return kernels.pack_for_mkl, (rows,)
    return kernels.pack_linear, (rows, not is_static(shape(source)))


def _stand_in(program: Program, weight: Node) -> Node:
    node = add_placeholder(f"{weight.name}_packed", fake(weight), before=weight)
    program.inputs[node] = InputSpec(InputKind.CUSTOM_OBJ, TensorArgument(node.name), node.name)
    return node


def _use_packed(node: Node, stand_ins: list[Node]) -> None:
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


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each call then faults its activations in again.

    It raises that threshold to the largest block freed so far, up to 32 MiB, so free one of nearly that size.
    """
    torch.empty(31 * MIB, dtype=torch.uint8)


def is_ordinary(value: Tensor) -> bool:
    return (
        float(torch.linalg.vector_norm(value)) < _LARGEST_ORDINARY
        if value.is_floating_point() or value.is_complex()
        else True
    )


def is_finite(weight: Tensor) -> bool:
    if weight.is_floating_point() or weight.is_complex():
        return weight.dtype in (torch.bfloat16, torch.float32, torch.float64) and math.isfinite(weight.sum())
    return True


def _clamp(node: Node) -> tuple[Any, ...] | None:
    name = packet(node).__name__.rstrip("_") if isinstance(node.target, torch._ops.OpOverload) else None
    if name in ("relu", "hardsigmoid"):
        return name, [None], ""
    if name not in ("relu6", "hardtanh", "clamp"):
        return None
    bounds = [0, 6] if name == "relu6" else list(arguments(node).values())[1:]
    is_range = all(isinstance(bound, (int, float)) for bound in bounds) and bounds[0] < bounds[1]
    return ("hardtanh", [float(bound) for bound in bounds], "") if is_range else None


def clamps_in(program: Program) -> dict[Node, tuple[Any, ...]]:
    return {node: clamp for node in program.graph.nodes if (clamp := _clamp(node))}


def fuse_clamps(program: Program, sound: Iterable[Node]) -> bool:
    """Fuse the activations that would hide a NaN, where none can arise from `sound` weights and ordinary inputs."""
    finite = finite_values(program.graph, sound, program.user_inputs)
    changed = False
    for node, clamp in clamps_in(program).items():
        kernel = operand(node)
        while len(kernel.users) == 1 and packet(kernel) in ops.PERMUTES | ops.RESHAPES | {aten.slice}:
            kernel = operand(kernel)
        args = with_activation(kernel, clamp) if kernel in finite and len(kernel.users) == 1 else None
        if args is not None:
            kernel.args, changed = args, True
            node.replace_all_uses_with(operand(node))
            program.graph.erase_node(node)
    return changed
