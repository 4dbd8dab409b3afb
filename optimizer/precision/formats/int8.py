"""Builds int8 layers. Quantizing the weight folds, and dequantizing it stays in the graph."""

from dataclasses import asdict

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, operand, rank
from frostfold.precision.format import Calibrated, Format
from frostfold.precision.formats.int8_schemes import Scheme, for_conv, for_linear, quantize_layer, round_rows
from frostfold.precision.formats.marked import as_image, has_kernels, marked
from frostfold.precision.formats.onednn_trials import Int8Trial
from frostfold.precision.observers import MinMax
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal

_NOT_FINITE = "the weight is not finite"
_NORMS = (aten.layer_norm, aten.rms_norm)


class Int8(Format):
    """Weights with a scale for each output channel, and inputs on 256 levels."""

    name = "int8"
    needs_calibration = True
    trial = Int8Trial()

    def calibrates(self, layer: Layer) -> bool:
        return has_kernels(layer)

    def fit(self, layer: Layer, weight: Tensor, observer: MinMax) -> Scheme | None:
        if not layer.kernel:
            return for_linear(observer, weight)
        saw_only_zeros = not observer.levels().step
        return None if saw_only_zeros else for_conv(observer, weight, layer.geometry.groups)

    def layer(self, g: Rewriter, layer: Layer, calibrated: Calibrated | None) -> Node:
        if not torch.backends.mkldnn.is_available():
            raise Refusal("int8 needs oneDNN, which this build of torch lacks")
        if not has_kernels(layer):
            raise Refusal("int8 serves linear layers, and 1d and 2d convs that are not transposed")
        if calibrated is None:
            raise Refusal("its weight is not finite, or calibration saw no range of finite values")
        g.require_within(layer.weight, torch.finfo().max, _NOT_FINITE)
        scheme: Scheme = calibrated.fit
        mean, spread = calibrated.statistics["input_mean"], calibrated.statistics.get("input_spread")
        source = layer.input
        if spread:
            scale = g.call(aten.reciprocal.default, spread)
            shift = g.call(aten.neg.default, build.multiply(g, mean, scale)) if scheme.is_centred else None
            source = _scaled(g, source, scale, shift)
        whole, scales, bias = quantize_layer(
            g.call, layer.weight, rank(layer.weight), layer.bias, mean, spread, scheme.is_centred
        )
        weight = g.call(aten.mul.Tensor, as_image(g, layer, whole), as_image(g, layer, scales))
        return marked(g, layer, asdict(scheme.levels), input=source, weight=weight, bias=bias)

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node:
        g.require_within(table, torch.finfo().max, _NOT_FINITE)
        whole, scales = round_rows(g.call, table, 2)
        rows = g.call(aten.embedding.default, build.cast(g, whole, torch.int8), operand(node, 1))
        factors = g.call(aten.embedding.default, scales, operand(node, 1))
        return build.multiply(g, build.cast(g, rows, dtype(node)), factors)


def _scaled(g: Rewriter, source: Node, scale: Node, shift: Node | None) -> Node:
    """`source * scale + shift`, folded into the norm or gain before it if nothing else reads that."""
    op = g.private_op(source)
    given = arguments(source) if op in _NORMS else {}
    is_norm = op is aten.layer_norm or (op is aten.rms_norm and not shift)
    if is_norm and len(given["normalized_shape"]) == 1 and all(map(g.is_constant, source.all_input_nodes[1:])):
        bias = build.multiply(g, given["bias"], scale) if given.get("bias") else None
        folded = {"weight": build.multiply(g, scale, given["weight"]), "bias": build.add(g, bias, shift)}
        return g.call_by_name(source.target, given | folded)
    gain = read_affine(g, source) if op is aten.mul else None
    if gain and gain.axes in ((), (rank(source) - 1,)):
        source, scale = gain.input, build.multiply(g, scale, gain.vectors(g, len(scale.meta["val"]))[0])
    return g.call(aten.addcmul.default, shift, source, scale) if shift else build.multiply(g, source, scale)
