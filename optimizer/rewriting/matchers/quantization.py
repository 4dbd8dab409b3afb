"""The ops with which torchao and PT2E go between floats and integers, read as one kind of thing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.nodes import Shape, arguments, dtype, expression, fake, is_static, op_name, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter

QUANTIZERS = ("torchao.quantize_affine", "quantized_decomposed.quantize_per_tensor")
DEQUANTIZERS = (
    "torchao.dequantize_affine",
    "quantized_decomposed.dequantize_per_tensor",
    "quantized_decomposed.dequantize_per_channel",
)
CHOOSERS = ("torchao.choose_qparams_affine", "quantized_decomposed.choose_qparams")
BYTES = (torch.int8, torch.uint8)


@dataclass(frozen=True)
class Grid:
    """A value is `(level - zero) * scale`, with one scale and zero for each block of the input."""

    input: Node
    #: The extent of a block in each dimension.
    block: Shape
    #: Numbers, or tensors with an entry for each block. An op that chooses them has neither.
    scale: Any
    zero: Any
    low: int
    high: int

    @property
    def split(self) -> list[tuple[Any, bool]]:
        """The input's sizes, with any that has several blocks cut in two. Each says whether it lies within a block."""
        sizes: list[tuple[Any, bool]] = []
        for size, extent in zip(shape(self.input), self.block, strict=True):
            is_cut = extent not in (1, size)
            sizes += [(size // extent, False), (extent, True)] if is_cut else [(size, extent != 1)]
        return sizes

    def blocks(self, g: Rewriter, values: Node) -> Node:
        return build.reshape(g, values, [size for size, _ in self.split])

    def per_block(self, g: Rewriter, factor: Any) -> Any:
        """A scale or zero, in the shape that broadcasts over the `blocks`."""
        if not isinstance(factor, Node):
            return factor
        return build.reshape(g, factor, [1 if is_within else size for size, is_within in self.split])


def read_grid(g: Rewriter, node: Any, kinds: tuple[str, ...]) -> Grid | None:
    """None unless the node is one of these kinds of op, and its levels fit a byte."""
    if g.op(node) is None or op_name(node.target) not in kinds:
        return None
    given = arguments(node)
    source: Node = given["input"]
    levels = dtype(source) if op_name(node.target) in DEQUANTIZERS else _first(given, "output_dtype target_dtype dtype")
    if levels not in BYTES or not rank(source) or 0 in shape(source) or given.get("input_dtype", levels) != levels:
        return None
    block = [1 if dim == given.get("axis", -1) else size for dim, size in enumerate(shape(source))]
    if "block_size" in given:
        block = [expression(fake(extent)) if isinstance(extent, Node) else extent for extent in given["block_size"]]
    pairs = zip(shape(source), block, strict=False)
    is_even = all(extent in (1, size) or (is_static([size, extent]) and size % extent == 0) for size, extent in pairs)
    low, high = given.get("quant_min"), given.get("quant_max")
    low, high = torch.iinfo(levels).min if low is None else low, torch.iinfo(levels).max if high is None else high
    if len(block) != rank(source) or not is_even or given.get("axis", 0) < 0 or not is_static([low, high]):
        return None
    return Grid(source, tuple(block), _first(given, "scale scales"), _first(given, "zero_point zero_points"), low, high)


def _first(given: dict[str, Any], names: str) -> Any:
    return next((given[name] for name in names.split() if name in given), None)
