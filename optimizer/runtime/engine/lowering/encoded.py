"""Quantized weights: finding them in a graph, and rounding the inputs that meet them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from frostfold.graph.input_rounding import LAYERS, input_dtype, input_grid
from frostfold.graph.nodes import ancestors, operand, shape
from frostfold.graph.quantized import Quantized, hadamard, read_quantized
from frostfold.runtime.engine.kernels.quantize import IMAGE_PARTS, LONGEST_QUANTIZED, Quantize, QuantizeImages
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import Builder
from frostfold.runtime.engine.plan.expressions import Computed, Expression, apply
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import Temporary, View, dense

# With a rounded input of at most this many steps, no sum of a weight's row of this length overflows 32 bits.
_MOST_STEPS, _LONGEST_WEIGHT_ROW = 256 * 1024, 46_400


@dataclass(frozen=True)
class Decoding:
    """The nodes that decode one layer's weight. They stand directly before the layer, and nothing else reads them."""

    nodes: list[Node]
    parts: Quantized[Node]


def separate_decodings(graph: Graph, free: Collection[Node], fixed: Collection[Node]) -> dict[Node, Decoding]:
    """Gives each layer with a quantized weight a decoding of its own, which can then join the layer's region."""
    decodings = {}
    for layer in [node for node in graph.nodes if node.target in LAYERS and node in free]:
        weight = operand(layer, 1)
        if (parts := read_quantized(weight, fixed)) is None:
            continue
        shared = [node for node in ancestors([weight]) if node not in fixed]
        if all(node in free for node in shared):
            copies: dict[Node, Node] = {}
            with graph.inserting_before(layer):
                for node in shared:
                    copies[node] = graph.node_copy(node, lambda source, made=copies: made.get(source, source))  # type: ignore[misc]
            if operand(layer) is not weight:
                layer.replace_input_with(weight, copies[weight])
                decodings[layer] = Decoding(list(copies.values()), parts)
            for node in reversed([*shared, *copies.values()]):
                if not node.users:
                    graph.erase_node(node)
    return decodings


@dataclass(frozen=True)
class Encoded:
    """A layer's weight as the lowerings see it. One that is not quantized has only `values`."""

    values: View
    #: The sizes and dtype that it would have if it were decoded.
    sizes: tuple[Size, ...]
    dtype: torch.dtype
    #: [output], or [output, group] like the zeros.
    scales: View | None = None
    zeros: View | None = None
    rotation: int = 1
    #: What the layer's input may be rounded to.
    input: torch.dtype | None = None
    grid: float | None = None

    @classmethod
    def of(cls, weight: "View | Encoded") -> "Encoded":
        return cls(weight, weight.sizes, weight.dtype) if isinstance(weight, View) else weight

    @classmethod
    def read(cls, b: Builder, layer: Node, parts: Quantized[Node]) -> "Encoded":
        def factors(node: Node) -> View:
            b.shared.require(node, weights.is_moderate)
            view = weights.weight_view(b.shared, node)
            kept = 2 if parts.group else 1
            return view.restrided(view.sizes[:kept], view.strides[:kept])

        if parts.rotation:
            b.shared.require(parts.rotation, _is_hadamard)
        decoded, grid = operand(layer, 1), None if parts.rotation else input_grid(layer)
        return cls(
            weights.weight_view(b.shared, parts.whole),
            shape(decoded),
            decoded.meta["val"].dtype,
            factors(parts.scales),
            factors(parts.zeros) if parts.zeros else None,
            shape(parts.rotation)[0] if parts.rotation else 1,
            torch.int8 if grid else input_dtype(layer),
            grid,
        )

    @property
    def has_groups(self) -> bool:
        return self.scales is not None and self.scales.rank == 2

    def unrotated(self, b: Builder) -> View:
        """The values for an input that is neither rounded nor rotated."""
        return self.values if self.rotation == 1 else weights.unrotated(b, self.values, self.rotation)

    def scaled(self, b: Builder, sums: Expression) -> Expression:
        """Its views are along the output channels. A weight in groups is scaled in the tile instead."""
        if self.scales is None or self.has_groups:
            return sums
        return apply("mul", sums, weights.rearranged(b, self.scales, torch.float32))

    def levels_dtype(self, b: Builder) -> torch.dtype | None:
        """What this processor rounds the input to. None if it computes in floats."""
        channels = self.sizes[1]
        fits = channels % 4 == 0 and channels <= LONGEST_QUANTIZED and math.prod(self.sizes[1:]) <= _MOST_STEPS
        if self.input is None or self.zeros or not fits or not b.machine.has_int16_products:
            return None
        is_int8 = self.input == self.values.dtype == torch.int8 and not self.has_groups
        return torch.uint8 if is_int8 and b.machine.has_int8_products else torch.int16


def _is_hadamard(matrix: Tensor) -> bool:
    return torch.equal(matrix, hadamard(len(matrix)))


def _cannot_overflow(whole: Tensor) -> bool:
    lengths = (torch.linalg.vector_norm(rows.flatten(1).float(), dim=1) for rows in whole.split(256))
    return all(bool(length.max() <= _LONGEST_WEIGHT_ROW) for length in lengths)


def rounded(b: Builder, x: View, weight: Encoded, dtype: torch.dtype, pairing: int) -> tuple[View, Expression]:
    """The levels of an input whose channels are last, and what turns the sums of their products into real numbers.

    The expression's views broadcast to the layer's result, with its channels last.
    """
    taps = math.prod(weight.sizes[2:])
    key = ("rounded", x, dtype, weight.rotation, pairing, taps, weight.grid)
    if key not in b.remembered:
        b.require(x.sizes[-1] <= LONGEST_QUANTIZED, "its rows are too long to round")
        levels = dense(Temporary(dtype, x.count), x.sizes)
        if taps == 1:
            scales = b.temporary((*x.sizes[:-1], 2), torch.float32)
            b.add(Quantize(levels, x, scales, weight.rotation, pairing, weight.grid))
        else:
            scales = b.temporary((x.sizes[0], *[1] * (x.rank - 2), 2), torch.float32)
            bounds = b.temporary((x.sizes[0], 2, IMAGE_PARTS), torch.float32)
            b.add(QuantizeImages(levels, x, scales, weight.rotation, pairing, weight.grid, bounds, taps))
        b.remembered[key], b.remembered["scales of", levels] = levels, scales
    levels = b.remembered[key]
    step, minus_zero = (b.remembered["scales of", levels].narrow(-1, position, 1) for position in range(2))

    sums: Expression = Computed()
    if dtype == torch.uint8:
        sums = apply("fma", minus_zero, weights.row_sums(b, weight.values), sums)
    elif weight.values.dtype == torch.int16:
        b.shared.require(weight.values.buffer.weight, _cannot_overflow)
    return levels, apply("mul", weight.scaled(b, sums), step)
