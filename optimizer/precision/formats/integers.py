"""What the integer formats share: a weight in the form of `graph/quantized.py`, and a mark on the layer's input."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.input_rounding import mark_input, rounded_input
from frostfold.graph.nodes import aten, packet, shape
from frostfold.graph.quantized import Call, Quantized, decoded
from frostfold.graph.scratch import Scratch
from frostfold.precision.costs import PASS_COST, Rates
from frostfold.precision.format import Format, LayerFunction, Specimen
from frostfold.precision.formats.smoothing import Smoothing
from frostfold.precision.formats.windows import as_matrix, shares_one_scale, takes_windows, windows_of
from frostfold.precision.layers import is_depthwise, run_layer
from frostfold.report.advice import NO_CURE, NO_GAIN
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal

_CONVS = {1: aten.conv1d.default, 2: aten.conv2d.default, 3: aten.conv3d.default}
# Decoding may round a weight up, and a rotation sums many.
_LARGEST_WEIGHT = 1e30
_LARGEST_WINDOW = 32_768


@dataclass(frozen=True)
class Learned:
    """What calibration settled for one layer."""

    description: str
    #: None if the weight is shared, and so encoded as it would be without calibration.
    parts: Quantized[Tensor] | None
    bias: Tensor | None
    smoothing: Smoothing | None = None

    def __str__(self) -> str:
        return self.description


_NOTHING_LEARNED = Learned("", None, None)


class Integers(Format):
    """A format whose weights are whole numbers with scales."""

    #: What the engine may round a layer's input to.
    input_dtype = torch.int16

    def encode(self, call: Call, weight: Any, sizes: tuple[int, ...]) -> Quantized[Any]:
        """Without calibration. It works on tensors or on nodes, as `call` does."""
        raise NotImplementedError

    def encode_in_graph(self, g: Rewriter, weight: Node) -> Quantized[Node]:
        return self.encode(g.call, weight, shape(weight))

    def suits(self, layer: Layer) -> bool:
        return _obstacle(layer) is None

    def layer(self, g: Rewriter, layer: Layer, fit: Learned | None) -> Node:
        if obstacle := _obstacle(layer):
            raise obstacle
        _require_finite(g, layer.weight)
        fit, name = fit or _NOTHING_LEARNED, layer.node.name
        parts = self.encode_in_graph(g, layer.weight) if fit.parts is None else stored(g, name, fit.parts)
        source = layer.input if fit.smoothing is None else fit.smoothing.build(g, layer)
        bias = layer.bias if fit.bias is None else g.add_weight(f"{name}_bias", fit.bias)
        if takes_windows(layer):
            source, weight = windows_of(g.call, layer, source), decoded(g.call, *as_matrix(g.call, layer, parts))
            product = g.call(aten.linear.default, source, weight, bias)
        else:
            weight = decoded(g.call, parts, shape(layer.weight))
            product = _build(g, replace(layer, input=source, weight=weight, bias=bias))
        if self.rounds_input(layer):
            mark_input(product, self.input_dtype)
        return build.transpose(g, product) if takes_windows(layer) else product

    def rounds_input(self, layer: Layer) -> bool:
        """In int16, all that a conv's window holds shares one length. A huge window would leave each element little."""
        is_huge = (
            shares_one_scale(layer) and math.prod(shape(layer.weight)[1:]) * layer.geometry.groups > _LARGEST_WINDOW
        )
        return not (is_huge and self.input_dtype == torch.int16)

    def integer_rates(self, layer: Layer, products: float, bytes_per_weight: float, rotation_cost: float = 0) -> Rates:
        """The engine takes four input channels at once. It computes in fp32 if they do not divide, or for no gain."""
        if shape(layer.weight)[1] % 4 or products <= 1 or not self.rounds_input(layer):
            return Rates(min(products, 1.0), bytes_per_weight)
        passes = 2 if math.prod(layer.kernel) > 1 else 1  # one more finds the scale of an image, or windows overlap
        return Rates(products, bytes_per_weight, passes * (PASS_COST + rotation_cost))

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node:
        _require_finite(g, table)
        return build.decoded_rows(g, node, self.encode_in_graph(g, table), shape(table)[1])

    def emulate(self, specimen: Specimen, fit: Learned | None) -> LayerFunction:
        fit, layer, sizes = fit or _NOTHING_LEARNED, specimen.layer, tuple(specimen.weight.shape)
        parts = fit.parts or held(specimen.scratch, self.encode(operator.call, specimen.weight, sizes))
        bias = specimen.bias if fit.bias is None else fit.bias

        def run(x: Tensor) -> Tensor:
            x = x if fit.smoothing is None else fit.smoothing.apply(x, len(layer.kernel))
            # As in the engine, the input is rotated and the weight is not turned back.
            x = mix_channels(x, layer.axis, parts.rotation)
            if takes_windows(layer):
                rows = rounded_input(windows_of(operator.call, layer, x), self.input_dtype)
                return torch.nn.functional.linear(rows, scaled_levels(*as_matrix(operator.call, layer, parts)), bias).mT
            x = rounded_input(x, self.input_dtype, layer.kernel) if self.rounds_input(layer) else x
            return run_layer(layer, x, scaled_levels(parts, sizes), bias)

        return run


def mix_channels(x: Tensor, axis: int, rotation: Tensor | None) -> Tensor:
    """Rotates an input or a weight, whose input channels are at `axis`."""
    if rotation is None:
        return x
    rows = x.movedim(axis, -1)
    mixed = (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)
    return mixed if axis in (-1, x.dim() - 1) else torch.empty_like(x).copy_(mixed.movedim(-1, axis))


def scaled_levels(parts: Quantized[Tensor], sizes: Sequence[int]) -> Tensor:
    """The weight, still rotated. Torch multiplies floats ten times as fast as a mix of dtypes."""
    whole = parts.whole if parts.has_nibbles else parts.whole.float()
    weight: Tensor = decoded(operator.call, replace(parts, whole=whole, rotation=None), sizes)
    return weight


def largest_of_each(call: Call, weight: Any, axes: list[int]) -> Any:
    """The largest magnitude. It is never so small that a share of it would be zero."""
    return call(aten.clamp_min.default, call(aten.amax.default, call(aten.abs.default, weight), axes, True), 1e-30)


def as_whole(call: Call, weight: Any, scales: Any, dtype: torch.dtype) -> Any:
    whole = call(aten._to_copy.default, call(aten.round.default, call(aten.div.Tensor, weight, scales)), dtype=dtype)
    return call(aten.contiguous.default, whole)


def held(scratch: Scratch, parts: Quantized[Tensor]) -> Quantized[Tensor]:
    return replace(parts, whole=scratch.hold(parts.whole))


def stored(g: Rewriter, name: str, parts: Quantized[Tensor]) -> Quantized[Node]:
    whole, scales = g.add_weight(f"{name}_whole", parts.whole), g.add_weight(f"{name}_scales", parts.scales)
    rotation = None if parts.rotation is None else stored_rotation(g, parts.rotation)
    return Quantized(whole, scales, parts.has_nibbles, parts.group, rotation=rotation)


def stored_rotation(g: Rewriter, rotation: Tensor) -> Node:
    """All layers share the one of each width."""
    name = f"hadamard_{len(rotation)}"
    if name not in g.index or g.index[name]._erased:
        g.index[name] = g.add_weight(name, rotation.clone())
    return g.index[name]


def _obstacle(layer: Layer) -> Refusal | None:
    if layer.geometry.transposed or (layer.kernel and layer.axis != 1):
        return Refusal("integers serve linear layers, and convs that have a batch and are not transposed", NO_CURE)
    if is_depthwise(layer):
        return Refusal("a depthwise conv has few weights, and is computed in fp32 in any case", NO_GAIN)
    return None


def _require_finite(g: Rewriter, weight: Node) -> None:
    g.require_within(weight, _LARGEST_WEIGHT, "the weight is not finite, or nearly overflows")


def _build(g: Rewriter, layer: Layer) -> Node:
    if packet(layer.node) not in (aten.convolution, aten._convolution):
        return layer.build(g, checked=False)
    geometry = layer.geometry
    steps = map(list, (geometry.stride, geometry.padding or (), geometry.dilation))
    return g.call(_CONVS[len(layer.kernel)], layer.input, layer.weight, layer.bias, *steps, geometry.groups)
