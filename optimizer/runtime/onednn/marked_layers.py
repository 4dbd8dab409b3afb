"""What `frostfold.load` does with low-precision layers: gives each the best kernel that is right on this processor."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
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
    nodes_in,
    operand,
    packet,
    rank,
    shape,
)
from frostfold.graph.program import Program
from frostfold.runtime.codegen import run_in_torch
from frostfold.runtime.onednn import low_precision
from frostfold.runtime.onednn.epilogues import activation_of, takes_binary, with_activation, with_binary
from frostfold.runtime.onednn.kernels import PLAIN, mkldnn, pack_conv, pack_linear
from frostfold.runtime.onednn.low_precision import Kernel, Shapes
from frostfold.runtime.provider import Compiled, Region

_LAYERS = (aten.linear.default, aten.conv2d.default)
_HALVES = (torch.bfloat16, torch.float16)
# Up to this many rows a product waits for memory, and so gains nothing from faster multiplications.
_ROWS_BOUND_BY_MEMORY = 8


def marked_layers(program: Program) -> list[Node]:
    return [node for node in program.graph.nodes if node.target in _LAYERS and marks.LOW_PRECISION.is_on(node)]


class OneDnn:
    """The provider for layers of a lower precision: those that are marked and, with `takes_bf16`, linear ones in bf16.

    With `pack_per_call`, no weight is kept packed between calls.
    """

    def __init__(self, *, takes_bf16: bool, pack_per_call: bool) -> None:
        self._takes_bf16, self._pack_per_call = takes_bf16, pack_per_call
        #: For a layer that oneDNN's own op cannot run: what makes its kernel from its weights.
        self._makers: dict[Node, Callable[..., Kernel]] = {}
        #: For each of the others: its weight, and what that is packed for.
        self._native: dict[Node, tuple[Node, Shapes]] = {}
        self._packed: dict[Node, Tensor] = {}
        self._free: set[Node] = set()

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        layers = [node for node in free if node.target in _LAYERS and self._is_wanted(node)]
        if not layers or program.device != "cpu" or not torch.backends.mkldnn.is_available():
            return []
        fixed = program.tensors.keys() - volatile_values(program)
        position = {node: index for index, node in enumerate(program.graph.nodes)}
        self._free = set(free)
        return [[node] for node in layers if self._convert(node, fixed, position)]

    def _is_wanted(self, node: Node) -> bool:
        if marks.LOW_PRECISION.is_on(node):
            return True
        if not (self._takes_bf16 and node.target is aten.linear.default and dtype(node) == torch.bfloat16):
            return False
        source, weight, bias = arguments(node).values()
        has_plain_bias = bias is None or (shape(bias) == shape(weight)[:1] and fake(bias).is_contiguous())
        rows = math.prod(example_shape(source)[:-1])
        is_large = rank(weight) == 2 and rows > _ROWS_BOUND_BY_MEMORY and 0 not in shape(weight)
        return has_plain_bias and is_large and low_precision.is_native(torch.bfloat16)

    def _convert(self, node: Node, fixed: Collection[Node], position: dict[Node, int]) -> bool:
        """Turns the layer into a oneDNN op with its epilogue, if there is a kernel for it."""
        given, shapes = arguments(node), _shapes(node)
        weight, takes_epilogue = given["weight"], True
        stored = weight
        if dtype(node) in _HALVES and weight in fixed and low_precision.is_native(dtype(node)):
            self._native[node] = weight, shapes
        elif dtype(node) in _HALVES and weight in fixed:
            self._makers[node], stored = partial(_widened, shapes=shapes), [weight]
        elif _is_dequantized(weight, fixed) and given["bias"]:
            levels = Levels(**marks.LOW_PRECISION.get(node) or {})
            self._makers[node], stored = partial(low_precision.int8, levels=levels, shapes=shapes), list(weight.args)
            # A token's scale comes after the product.
            takes_epilogue = bool(levels.step) or not low_precision.is_native(torch.int8)
        else:
            return False
        node.target, node.kwargs = shapes.op, {}
        node.args = (given["input"], stored, given["bias"], *shapes.conv, *PLAIN)
        if not weight.users and weight.op != "placeholder":
            node.graph.erase_node(weight)
        if takes_epilogue and marks.LOW_PRECISION.is_on(node):
            _fuse_activation(node, self._free)
        if shapes.conv and node in self._native and self._free.issuperset(node.users):
            _fuse_residual(node, position)
        return True

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        (node,) = region.nodes
        if node in self._makers:
            make = partial(self._makers[node], *(weights[source] for source in nodes_in(node.args[1])))
            return run_in_torch(region, {node: low_precision.made(make, at_each_call=self._pack_per_call)})(weights)
        weight, shapes = self._native[node]
        if weight in weights:
            self._packed[node] = weights[weight] if self._pack_per_call else _pack(weights[weight], shapes)
        return run_in_torch(region, {node: partial(_with_one_dtype, node)})({**weights, weight: self._packed[node]})

    def packs(self, region: Region) -> list[Node]:
        (node,) = region.nodes
        return [self._native[node][0]] if node in self._native and not self._pack_per_call else []

    def unpack(self, weight: Node) -> Tensor:
        return next(self._packed[node] for node in weight.users if node in self._packed).to_dense()


def _pack(weight: Tensor, shapes: Shapes) -> Tensor:
    if shapes.conv:
        return pack_conv(weight.contiguous(), shapes.conv, shapes.input)
    return pack_linear(weight.contiguous(), shapes.rows, shapes.is_dynamic)


def _with_one_dtype(node: Any, source: Tensor, *rest: Any) -> Any:
    """ATen's layers refuse an input of another dtype. oneDNN's would compute in it."""
    if source.dtype != dtype(node):
        raise RuntimeError(f"This layer takes {dtype(node)}, not {source.dtype}.")
    return node.target._op(source, *rest)


def _widened(weight: torch.Tensor, shapes: Shapes) -> Kernel:
    return low_precision.floating(weight.float(), shapes)


def _shapes(node: Node) -> Shapes:
    given, source = arguments(node), operand(node)
    conv = tuple(given[name] for name in ("padding", "stride", "dilation", "groups") if name in given)
    return Shapes(example_shape(source), conv, not is_static(shape(source)))


def _is_dequantized(weight: Node, fixed: Collection[Node]) -> bool:
    if weight.target is not aten.mul.Tensor or not all(factor in fixed for factor in weight.args):
        return False
    whole, scales = weight.all_input_nodes
    is_per_channel = shape(scales) == (shape(whole)[0], *(1 for _ in shape(whole)[1:]))
    return (dtype(whole), dtype(scales)) == (torch.int8, torch.float32) and is_per_channel


def _only_reader(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _fuse_activation(kernel: Node, free: Collection[Node]) -> None:
    reader = _only_reader(kernel)
    while reader and packet(reader) in ops.PERMUTES | ops.RESHAPES:
        reader = _only_reader(reader)
    activation = activation_of(reader) if reader in free else None
    if activation and (fused := with_activation(kernel, activation)):
        kernel.args = fused
        reader.replace_all_uses_with(operand(reader))
        kernel.graph.erase_node(reader)


def _fuse_residual(conv: Node, position: dict[Node, int]) -> None:
    """Only where the sum directly follows the conv, so that nothing moves past a write."""
    add = _only_reader(conv)
    if add is not conv.next or add.target not in (aten.add.Tensor, aten.add_.Tensor) or not takes_binary(conv):
        return
    others = [value for value in add.all_input_nodes if value is not conv]
    if add.kwargs or len(add.args) != 2 or len(others) != 1 or not is_tensor(other := others[0]):
        return
    if (shape(other), dtype(other)) != (shape(conv), dtype(conv)) or not has_same_layout(fake(other), fake(conv)):
        return
    if add.target is aten.add_.Tensor and operand(add) is other and not can_overwrite(add, other, position):
        return
    conv.args = with_binary(conv, "add", other)
    conv.target = mkldnn._convolution_pointwise.binary
    add.replace_all_uses_with(conv)
    conv.graph.erase_node(add)
