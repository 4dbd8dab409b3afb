"""A scale and shift folds into the layer before it, or else into the layers after it."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from frostfold.analysis.layouts import has_same_layout
from frostfold.graph.nodes import arguments, aten, dtype, fake, rank, shape
from frostfold.report.advice import NO_OTHER_USE
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import AFFINES, read_affine
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.views import axis_before, behind_views

# The elements from which a weight is read from memory for each call, and not from a cache.
_LEAST_STREAMED = 2**16


def scale_outputs(g: Rewriter, layer: Layer, scale: Node | None, shift: Node | None) -> Layer:
    """(W x + b) s + t = (s W) x + (b s + t)"""
    bias = layer.bias and build.multiply(g, build.widen(g, layer.bias), scale)
    weight = layer.widened(g).scale_weight(g, scale, outputs=True) if scale else layer.weight
    return replace(layer, weight=weight, bias=build.add(g, bias, shift))


@rule("fold-affine", AFFINES, exact=False)
def fold_into_preceding(g: Rewriter, node: Node) -> Replacement:
    affine = read_affine(g, node)
    if affine is None:
        return None
    source, views = behind_views(g, affine.input)
    layer = read_layer(g, source)
    if layer is None:
        return None
    axes: list[int | None] = list(affine.axes)
    for view in views:
        axes = [None if axis is None else axis_before(view, axis) for axis in axes]
    if axes not in ([], [layer.axis]):
        raise Refusal(
            "the constant varies along another axis than the layer's channels",
            "Only a constant with one value for each channel can fold.",
        )
    if any(len(g.readers(value)) > 1 for value in (*views, source)):
        raise Refusal("the layer's own output is also used elsewhere", NO_OTHER_USE)
    result = scale_outputs(g, layer, *affine.vectors(g, layer.channels)).build(g)
    g.stand_in(source, result)
    for view in reversed(views):
        result = build.clone_with_input(g, view, result)
        g.stand_in(view, result)
    return result


def _following_layers(g: Rewriter, node: Node, axes: tuple[int, ...], shifts: bool) -> list[Layer] | None:
    """The layers that read `node`, if nothing else does and each can absorb a scale and shift along these axes."""
    readers = g.readers(node)
    layers = [layer for reader in readers if (layer := read_layer(g, reader))]
    if not layers or len(layers) < len(readers):
        return None
    if any(axes not in ((), (layer.axis,)) for layer in layers):
        raise Refusal(
            "the constant varies along another axis than the next layer's channels",
            "Only a constant with one value for each channel can fold.",
        )
    if shifts and any(layer.is_padded or layer.geometry.transposed for layer in layers):
        raise Refusal(
            "the next layer pads its input, and the shift must not reach the padding",
            "Pad before the shift, or drop the padding.",
        )
    return layers


def _scale_inputs(g: Rewriter, layer: Layer, source: Node, scale: Node | None, shift: Node | None) -> Node:
    """W (x s + t) + b = (W s) x + (W t + b)"""
    wide = layer.widened(g)
    weight = wide.scale_weight(g, scale, outputs=False) if scale else layer.weight
    bias = build.add(g, wide.bias, wide.response(g, shift)) if shift else layer.bias
    return replace(layer, input=source, weight=weight, bias=bias).build(g)


@rule("fold-affine-forward", AFFINES, exact=False)
def fold_into_following(g: Rewriter, node: Node) -> Replacement:
    affine = read_affine(g, node) if any(g.op(user) in LAYERS for user in node.users) else None
    if affine is None:
        return None
    layers = _following_layers(g, node, affine.axes, affine.shifts)
    if not layers or len({layer.axis for layer in layers}) > 1:
        return None
    if len(layers) < len(node.users) and not has_same_layout(fake(node), fake(affine.input)):
        return None  # the input cannot stand in for it
    scale, shift = affine.vectors(g, shape(node)[layers[0].axis])
    if shift:
        for layer in layers:
            layer.widened(g).require_precise_response(g, shift)
    affine.require_no_conversion(g)
    g.stand_in(node, affine.input)
    return {layer.node: _scale_inputs(g, layer, affine.input, scale, shift) for layer in layers}


def _streams_in_16_bits(g: Rewriter, layer: Layer) -> bool:
    """The engine keeps such an fp32 weight in half the bytes. That is worth more than a norm's gain costs."""
    is_large = dtype(layer.weight) == torch.float32 and math.prod(shape(layer.weight)) >= _LEAST_STREAMED
    if not is_large or (weight := g.value(layer.weight)) is None:
        return False
    sample = weight[:: max(len(weight) // 8, 1)]
    return any(torch.equal(sample.to(half).float(), sample) for half in (torch.bfloat16, torch.float16))


@rule("fold-affine-forward", (aten.layer_norm, aten.rms_norm), exact=False)
def fold_norm_into_following(g: Rewriter, node: Node) -> Replacement:
    given = arguments(node)
    scale, shift = given["weight"], given.get("bias")
    if not (scale or shift) or len(given["normalized_shape"]) != 1 or not all(map(g.is_constant, (scale, shift))):
        return None
    layers = _following_layers(g, node, (rank(node) - 1,), shift is not None)
    if layers is None or (scale and any(_streams_in_16_bits(g, layer) for layer in layers)):
        return None
    plain = g.call_by_name(node.target, given | {"weight": None, "bias": None})
    g.stand_in(node, plain)
    wide = torch.promote_types(dtype(node), torch.float32)
    scale, shift = (vector and build.cast(g, vector, wide) for vector in (scale, shift))
    return {layer.node: _scale_inputs(g, layer, plain, scale, shift) for layer in layers}


INTO_PRECEDING = (fold_into_preceding,)
INTO_FOLLOWING = (fold_into_following, fold_norm_into_following)
