"""Builds int8 layers. Quantizing the weight folds, and dequantizing it stays in the graph."""

from dataclasses import asdict, dataclass

import torch
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, operand, rank
from frostfold.graph.program import Program
from frostfold.precision import sites
from frostfold.precision.schemes import Scheme, quantize_layer, round_rows
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter

_NOT_FINITE = "the weight is not finite"
_FOLDS_INTO = (aten.layer_norm, aten.rms_norm, aten.mul)


@dataclass(frozen=True)
class Statistics:
    """A scheme's tensors, as weights of the program."""

    mean: Node
    spread: Node | None


def add_statistics(program: Program, layer: Layer, scheme: Scheme) -> Statistics:
    def stored(kind: str, tensor: torch.Tensor) -> Node:
        tensor = tensor.contiguous()
        value = program.fakes.tensor(tensor, tensor.shape, tensor.stride())
        node = program.add_buffer(f"{layer.node.name}_input_{kind}", value, before=program.user_inputs[0])
        program.tensors[node] = tensor
        return node

    return Statistics(stored("mean", scheme.mean), None if scheme.spread is None else stored("spread", scheme.spread))


def layer_in_int8(g: Rewriter, layer: Layer, scheme: Scheme, statistics: Statistics) -> Node:
    g.require_within(layer.weight, torch.finfo().max, _NOT_FINITE)
    mean, spread, source = statistics.mean, statistics.spread, layer.input
    if spread:
        scale = g.call(aten.reciprocal.default, spread)
        shift = g.call(aten.neg.default, build.multiply(g, mean, scale)) if scheme.is_centred else None
        source = _scaled(g, source, scale, shift)
    whole, scales, bias = quantize_layer(
        g.call, layer.weight, rank(layer.weight), layer.bias, mean, spread, scheme.is_centred
    )
    whole, scales = (sites.as_image(g, layer, value) for value in (whole, scales))
    weight = g.call(aten.mul.Tensor, whole, scales)
    return sites.marked(g, layer, asdict(scheme.levels), input=source, weight=weight, bias=bias)


def _scaled(g: Rewriter, source: Node, scale: Node, shift: Node | None) -> Node:
    """`source * scale + shift`, folded into the norm or gain before it if nothing else reads that."""
    op, given = (g.op(source), arguments(source)) if g.private_op(source) in _FOLDS_INTO else (None, {})
    is_norm = op is aten.layer_norm or (op is aten.rms_norm and not shift)
    if is_norm and len(given["normalized_shape"]) == 1 and all(map(g.is_constant, source.all_input_nodes[1:])):
        bias = given.get("bias") and build.multiply(g, given["bias"], scale)
        folded = {"weight": build.multiply(g, scale, given["weight"]), "bias": build.add(g, bias, shift)}
        return g.call_by_name(source.target, given | folded)
    gain = read_affine(g, source) if op is aten.mul else None
    if gain and gain.axes in ((), (rank(source) - 1,)):
        source, scale = gain.input, build.multiply(g, scale, gain.vectors(g, len(scale.meta["val"]))[0])
    return g.call(aten.addcmul.default, shift, source, scale) if shift else build.multiply(g, source, scale)


def embedding_in_int8(g: Rewriter, node: Node, table: Node) -> Node:
    g.require_within(table, torch.finfo().max, _NOT_FINITE)
    whole, scales = round_rows(g.call, table, 2)
    rows, factors = (
        g.call(aten.embedding.default, each, operand(node, 1)) for each in (build.cast(g, whole, torch.int8), scales)
    )
    return build.multiply(g, build.cast(g, rows, dtype(node)), factors)
