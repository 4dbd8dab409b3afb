"""The provider for bf16 layers on processors with AMX, whose matrix unit oneDNN uses and the engine does not."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis.effects import volatile_values
from frostfold.graph.nodes import arguments, aten, dtype, example_shape, fake, is_static, operand, rank, shape
from frostfold.graph.program import Program
from frostfold.runtime.codegen import run_in_torch
from frostfold.runtime.provider import Compiled, Region

_mkldnn: Any = torch.ops.mkldnn
# Up to this many rows a product waits for memory, and so gains nothing from faster multiplications.
_ROWS_BOUND_BY_MEMORY = 8
_NO_ACTIVATION = ("none", [None], "")


def has_amx() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_amx_tile_supported())


class Amx:
    """Each layer is a region. A conv runs in torch, which calls oneDNN, and a linear layer's weight is packed."""

    def __init__(self) -> None:
        self._packed: dict[Node, Tensor] = {}

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        if program.device != "cpu" or not has_amx():
            return []
        fixed = program.tensors.keys() - volatile_values(program)
        layers = (node for node in free if node.target in (aten.linear.default, aten.conv2d.default))
        return [[node] for node in layers if operand(node, 1) in fixed and _gains(node)]

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        (node,) = region.nodes
        if node.target is not aten.linear.default:
            return run_in_torch(region)(weights)
        weight, sizes = operand(node, 1), shape(operand(node))
        if weight in weights:
            rows = max(math.prod(sizes[:-1]), 16) if is_static(sizes) else None  # for fewer, oneDNN would not pack
            self._packed[weight] = _mkldnn._reorder_linear_weight(weights[weight].contiguous(), rows)
        return run_in_torch(region, {node: _packed_linear})({**weights, weight: self._packed[weight]})

    def packs(self, region: Region) -> list[Node]:
        return [operand(node, 1) for node in region.nodes if node.target is aten.linear.default]

    def unpack(self, weight: Node) -> Tensor:
        return self._packed[weight].to_dense()


def _gains(layer: Node) -> bool:
    given = arguments(layer)
    weight, bias = given["weight"], given["bias"]
    if dtype(layer) != torch.bfloat16 or 0 in shape(weight) or None in example_shape(layer):
        return False
    if layer.target is aten.conv2d.default:
        return bool(given["groups"] == 1)
    has_plain_bias = bias is None or (shape(bias) == shape(weight)[:1] and fake(bias).is_contiguous())
    return rank(weight) == 2 and has_plain_bias and math.prod(example_shape(layer)[:-1]) > _ROWS_BOUND_BY_MEMORY


def _packed_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dtype != weight.dtype:  # ATen refuses this, and oneDNN would compute in the input's dtype
        raise RuntimeError(f"This layer takes {weight.dtype}, not {input.dtype}.")
    result: Tensor = _mkldnn._linear_pointwise(input, weight, bias, *_NO_ACTIVATION)
    return result
