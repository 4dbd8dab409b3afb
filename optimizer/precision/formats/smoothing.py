"""Evens out the channels of a layer's input before it is rounded. The weight and the bias take the inverse."""

from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, rank
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter

_MOST = 1e3


@dataclass(frozen=True)
class Smoothing:
    """The layer reads `(x - centre) / spread`. Each has one entry for each input channel."""

    spread: Tensor
    centre: Tensor | None = None

    def apply(self, x: Tensor, spatial: int = 0) -> Tensor:
        """`spatial` dimensions follow the channels. Only a linear layer is centred."""
        return (x if self.centre is None else x - self.centre) / _along(self.spread, spatial)

    def widened(self, weight: Tensor) -> Tensor:
        return weight * _along(self.spread, weight.dim() - 2)

    def build(self, g: Rewriter, layer: Layer) -> Node:
        """The new input. It folds into the norm or gain before it, if nothing else reads that."""
        source, name = layer.input, layer.node.name
        scale = g.add_weight(f"{name}_input_scale", _along(1 / self.spread, len(layer.kernel)))
        shift = None if self.centre is None else g.add_weight(f"{name}_input_shift", -self.centre / self.spread)
        op = None if layer.kernel else g.private_op(source)
        is_norm = op is aten.layer_norm or (op is aten.rms_norm and not shift)
        given = arguments(source) if is_norm else {}
        if is_norm and len(given["normalized_shape"]) == 1 and all(map(g.is_constant, source.all_input_nodes[1:])):
            bias = build.multiply(g, given["bias"], scale) if given.get("bias") else None
            folded = {"weight": build.multiply(g, scale, given["weight"]), "bias": build.add(g, bias, shift)}
            return g.call_by_name(source.target, given | folded)
        gain = read_affine(g, source) if op is aten.mul else None
        if gain and gain.axes in ((), (rank(source) - 1,)):
            source, scale = gain.input, build.multiply(g, scale, gain.vectors(g, len(self.spread))[0])
        scaled = build.multiply(g, source, scale)
        return g.call(aten.add.Tensor, scaled, shift) if shift else scaled


def balanced(of_input: Tensor, of_weight: Tensor) -> Tensor:
    """The spread that shares each channel's magnitude evenly between the input and the weight, as SmoothQuant does."""
    # A channel that was quiet in calibration need not stay so.
    of_input, of_weight = (sizes.maximum(sizes.median() / 4).clamp_min(1e-20) for sizes in (of_input, of_weight))
    spread = (of_input / of_weight).sqrt()
    return (spread / spread.median()).clamp(1 / _MOST, _MOST)


def _along(vector: Tensor, spatial: int) -> Tensor:
    return vector.reshape(-1, *(1,) * spatial)
