"""What `frostfold.load` does with low-precision layers: gives each the best kernel that is right on this processor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import volatile_values
from frostfold.analysis.layouts import has_same_layout
from frostfold.analysis.liveness import can_overwrite
from frostfold.graph import marks
from frostfold.graph.levels import Levels
from frostfold.graph.nodes import (
    arguments,
    aten,
    dtype,
    example_shape,
    fake,
    is_static,
    is_tensor,
    operand,
    packet,
    shape,
)
from frostfold.graph.program import Program
from frostfold.runtime.onednn import low_precision
from frostfold.runtime.onednn.epilogues import activation_of
from frostfold.runtime.onednn.kernels import PLAIN, mkldnn
from frostfold.runtime.onednn.low_precision import Kernel, Shapes

_LAYERS = (aten.linear.default, aten.conv2d.default)


def marked_layers(program: Program) -> list[Node]:
    return [node for node in program.graph.nodes if node.target in _LAYERS and marks.LOW_PRECISION.is_on(node)]


def unmarked(program: Program) -> Program:
    """A copy whose layers compute just what the file says."""
    copy = program.copy()
    for node in marked_layers(copy):
        marks.LOW_PRECISION.remove(node)
    return copy


def install_kernels(program: Program) -> dict[Node, Callable[[], Kernel]]:
    """Turn marked layers into oneDNN ops, with epilogues. Returns what makes a kernel for each of the others."""
    layers = marked_layers(program)
    if not layers or program.device != "cpu" or program.weights_may_change or not torch.backends.mkldnn.is_available():
        return {}
    volatile = volatile_values(program)
    tensors = {node: tensor for node, tensor in program.tensors.items() if node not in volatile}
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    callees: dict[Node, Callable[[], Kernel]] = {}
    for node in layers:
        given, shapes = arguments(node), _shapes(node)
        weight, takes_epilogue = given["weight"], True
        if dtype(node) in (torch.bfloat16, torch.float16) and weight in tensors:
            if not low_precision.is_native(dtype(node)):
                callees[node] = partial(_widened, tensors[weight], shapes)
        elif _is_dequantized(weight, tensors) and given["bias"]:
            levels = Levels(**marks.LOW_PRECISION.get(node) or {})
            callees[node] = partial(
                low_precision.int8, tensors[operand(weight)], tensors[operand(weight, 1)], levels, shapes
            )
            # A token's own scale is applied after the product, so no activation can go inside the kernel.
            takes_epilogue = bool(levels.step) or not low_precision.is_native(torch.int8)
        else:
            continue
        node.args, node.kwargs = (operand(node), None if node in callees else weight, given["bias"]), {}
        if not weight.users and weight.op != "placeholder":
            program.graph.erase_node(weight)
        if takes_epilogue:
            node.target, node.args = shapes.op, (*node.args, *shapes.conv, *PLAIN)
            _fuse_activation(node)
        if shapes.conv and node not in callees:
            _fuse_residual(node, position)
    return callees


def _widened(weight: torch.Tensor, shapes: Shapes) -> Kernel:
    return low_precision.floating(weight.float(), shapes)


def _shapes(node: Node) -> Shapes:
    given, source = arguments(node), operand(node)
    conv = tuple(given[name] for name in ("padding", "stride", "dilation", "groups") if name in given)
    return Shapes(example_shape(source), conv, not is_static(shape(source)))


def _is_dequantized(weight: Node, tensors: dict[Node, torch.Tensor]) -> bool:
    if weight.target is not aten.mul.Tensor or not all(factor in tensors for factor in weight.args):
        return False
    whole, scales = weight.all_input_nodes
    is_per_channel = shape(scales) == (shape(whole)[0], *(1 for _ in shape(whole)[1:]))
    return (dtype(whole), dtype(scales)) == (torch.int8, torch.float32) and is_per_channel


def _only_reader(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _fuse_activation(kernel: Node) -> None:
    reader = _only_reader(kernel)
    while reader and packet(reader) in ops.PERMUTES | ops.RESHAPES:
        reader = _only_reader(reader)
    activation = reader and activation_of(reader)
    if activation:
        kernel.args = (*kernel.args[:-3], *activation)
        reader.replace_all_uses_with(operand(reader))
        kernel.graph.erase_node(reader)


def _fuse_residual(conv: Node, position: dict[Node, int]) -> None:
    """Only where the sum directly follows the conv, so that nothing moves past a write."""
    add = _only_reader(conv)
    if add is not conv.next or add.target not in (aten.add.Tensor, aten.add_.Tensor) or conv.args[-3] != "none":
        return
    others = [value for value in add.all_input_nodes if value is not conv]
    if add.kwargs or len(add.args) != 2 or len(others) != 1 or not is_tensor(other := others[0]):
        return
    if (shape(other), dtype(other)) != (shape(conv), dtype(conv)) or not has_same_layout(fake(other), fake(conv)):
        return
    if add.target is aten.add_.Tensor and operand(add) is other and not can_overwrite(add, other, position):
        return
    source, *rest = conv.args[:-3]
    conv.target = mkldnn._convolution_pointwise.binary
    conv.args = (source, other, *rest, "add", None, None, [None], None)
    add.replace_all_uses_with(conv)
    conv.graph.erase_node(add)
