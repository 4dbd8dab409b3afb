"""Fewer and cheaper calls between the matrix products."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.dtypes import Certainty
from frostfold.graph.nodes import arguments, aten, dtype, is_static, operand, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.cleanup import zero_padding


@rule("cpu-rms-norm", (aten.rms_norm,), exact=False)
def rms_norm_by_length(g: Rewriter, node: Node) -> Replacement:
    """x / sqrt(mean(x^2) + eps) = x / hypot(|x|, sqrt(n eps)) * sqrt(n): three ops, where torch runs six."""
    given = arguments(node)
    source, sizes, weight = given["input"], given["normalized_shape"], given["weight"]
    if dtype(node) != torch.float32 or len(sizes) != 1 or not is_static(sizes) or not g.is_constant(weight):
        return None
    # The constants are fp32, and would widen a narrower input. The default epsilon also depends on the dtype.
    if g.sure_dtypes.certainty(source) < (Certainty.SURE if given["eps"] is None else Certainty.AT_LEAST):
        return None
    epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    length = g.call(aten.linalg_vector_norm.default, source, 2, [-1], True)
    divisor = g.call(aten.hypot.default, length, build.full(g, [], math.sqrt(sizes[0] * epsilon), like=node))
    gain = math.sqrt(sizes[0])
    return build.multiply(
        g,
        g.call(aten.div.Tensor, source, divisor),
        build.multiply(g, build.cast(g, weight, dtype(node)), gain) if weight else gain,
    )


@rule("cpu-padding", ops.named("conv1d conv2d conv3d convolution"), exact=False)
def crop_instead_of_padding(g: Rewriter, node: Node) -> Replacement:
    """For uneven padding before a strided conv, let the conv pad both sides, and drop the extra outputs."""
    layer = read_layer(g, node)
    if layer is None:
        return None
    sides = zero_padding(g, layer.input, len(layer.kernel))
    if not sides or layer.geometry.transposed or layer.is_padded or min(layer.geometry.stride) < 2:
        return None
    if not is_static(shape(node)[layer.axis + 1 :]) or any(left > right for left, right in sides):
        return None
    strides = layer.geometry.stride
    extras = [math.ceil((right - left) / step) for (left, right), step in zip(sides, strides, strict=True)]
    padding = tuple(left + extra * step for (left, _), extra, step in zip(sides, extras, strides, strict=True))
    if any(amount >= extent for amount, extent in zip(padding, layer.kernel, strict=True)):
        return None
    result = replace(layer, input=operand(layer.input), geometry=replace(layer.geometry, padding=padding)).build(g)
    for dim, extra in enumerate(extras, layer.axis + 1):
        result = g.call(aten.slice.Tensor, result, dim, extra, extra + shape(node)[dim])
    return result


RULES = (rms_norm_by_length, crop_instead_of_padding)
