"""bf16 and fp16. A layer casts its input down and its result up, and casts between neighbours then cancel."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from frostfold.analysis import ops
from frostfold.analysis.layouts import is_channels_last
from frostfold.graph import marks
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_tensor, operand, rank, shape
from frostfold.precision.costs import PASS_COST, Processor, Rates
from frostfold.precision.format import Format, LayerFunction, Specimen
from frostfold.precision.layers import run_layer
from frostfold.report.advice import NO_CURE
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.targets.cpu.lowering import is_lowerable
from frostfold.targets.cpu.problems import as_2d

NAME = "cancel-casts"
_HALVES = (torch.bfloat16, torch.float16)
# Every other op stays in fp32: norms, softmax, attention, reductions, exponentials.
_ACTIVATIONS = ops.named("relu relu6 hardtanh leaky_relu gelu silu hardswish")
_MOVES = ops.RESHAPES | ops.PERMUTES | ops.named("slice contiguous pad constant_pad_nd max_pool2d")
_JOINS = ops.named("add mul cat")


class Half(Format):
    """A float of 16 bits. Each layer casts its input down and its result up, and its rules then cancel the casts."""

    def __init__(self, name: str, half: torch.dtype) -> None:
        self.name, self.rules = name, (cancel_casts, widen_later)
        self._dtype = half

    def layer(self, g: Rewriter, layer: Layer, fit: None) -> Node:
        weight = self._rounded(g, layer.weight)
        bias = None if layer.bias is None else self._rounded(g, layer.bias)
        source = build.cast(g, layer.input, self._dtype)
        narrow = replace(layer, input=source, weight=weight, bias=bias)
        result = _marked(g, narrow) if _has_onednn_kernel(layer) else narrow.build(g, checked=False)
        return build.cast(g, result, torch.float32)

    def rates(self, processor: Processor, layer: Layer) -> Rates:
        is_in_pairs = self._dtype == torch.bfloat16 and shape(layer.weight)[1] % 2 == 0
        return Rates(processor.bf16 if is_in_pairs else 1.0, 2, 2 * PASS_COST)

    def emulate(self, specimen: Specimen, fit: None) -> LayerFunction:
        def rounded(value: Tensor) -> Tensor:
            return value.to(self._dtype).float()

        layer, bias = specimen.layer, None if specimen.bias is None else rounded(specimen.bias)
        return lambda x: rounded(run_layer(layer, rounded(x), rounded(specimen.weight), bias))

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node:
        return build.cast(g, build.clone_with_input(g, node, self._rounded(g, table)), torch.float32)

    def _rounded(self, g: Rewriter, weight: Node) -> Node:
        reason = f"the weight is not finite in {str(self._dtype).removeprefix('torch.')}"
        cure = "bf16 has a wider range." if self._dtype == torch.float16 else NO_CURE
        g.require_within(weight, torch.finfo(self._dtype).max, reason, cure)
        return build.cast(g, weight, self._dtype)


def _has_onednn_kernel(layer: Layer) -> bool:
    """Linear layers, and plain convs of one or two dimensions."""
    return is_lowerable(layer) and rank(layer.node) > 1 and len(layer.kernel) < 3 and not layer.geometry.transposed


def _marked(g: Rewriter, layer: Layer) -> Node:
    """The layer in the form that oneDNN's kernels take, with the mark that lets `load` use them."""

    def as_image(value: Node) -> Node:
        value = g.call(aten.unsqueeze.default, value, 2) if len(layer.kernel) == 1 else value
        if is_channels_last(fake(value)):
            return value
        return g.call(aten.contiguous.default, value, memory_format=torch.channels_last)

    if layer.kernel:
        geometry = as_2d(layer.geometry)
        steps = map(list, (geometry.stride, geometry.padding or (), geometry.dilation))
        weight = as_image(layer.weight)
        result = g.call(aten.conv2d.default, as_image(layer.input), weight, layer.bias, *steps, geometry.groups)
    else:
        result = g.call(aten.linear.default, layer.input, layer.weight, layer.bias)
    marks.LOW_PRECISION.set(result, {})
    return g.call(aten.squeeze.dim, result, 2) if len(layer.kernel) == 1 else result


def _is_cast(g: Rewriter, node: Node) -> bool:
    return g.op(node) is aten._to_copy and node.kwargs.keys() == {"dtype"}


def _narrow_source(g: Rewriter, node: Node) -> Node | None:
    is_widening = _is_cast(g, node) and dtype(node) == torch.float32 and dtype(operand(node)) in _HALVES
    return operand(node) if is_widening else None


def _is_narrowed(g: Rewriter, node: Node, depth: int = 6) -> bool:
    """Whether the value soon reaches a cast back down, so that moving a cast past it pays."""
    return depth > 0 and any(
        (_is_cast(g, user) and dtype(user) in _HALVES)
        or (g.op(user) in _MOVES | _ACTIVATIONS | _JOINS and _is_narrowed(g, user, depth - 1))
        for user in node.users
    )


@rule(NAME, (aten._to_copy,), exact=False)
def cancel_casts(g: Rewriter, node: Node) -> Replacement:
    """down(up(x)) = x"""
    source = _narrow_source(g, operand(node)) if _is_cast(g, node) else None
    return source if source and dtype(source) == dtype(node) else None


@rule(NAME, _ACTIVATIONS | _MOVES | _JOINS, exact=False)
def widen_later(g: Rewriter, node: Node) -> Replacement:
    """f(up(x)) = up(f(x))"""
    sources = {value: _narrow_source(g, value) for value in node.all_input_nodes if is_tensor(value)}
    halves = {None if source is None else dtype(source) for source in sources.values()}
    if len(halves) != 1 or None in halves or not is_tensor(node):
        return None
    feeds_activation = all(g.op(user) in _ACTIVATIONS for user in node.users)
    if g.op(node) not in _ACTIVATIONS and not (_is_narrowed(g, node) or feeds_activation):
        return None
    if g.op(node) in _JOINS:
        # A sum that a norm reads is a residual stream, in which rounding would pile up. In fp16 it could overflow.
        is_stream = any(g.op(user) not in _MOVES | _ACTIVATIONS | _JOINS | ops.CASTS for user in node.users)
        if is_stream or halves == {torch.float16}:
            return None
    if arguments(node).get("value"):  # padding that the narrow dtype may not hold
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda value: sources.get(value) or value)
    return build.cast(g, g.call(node.target, *args, **kwargs), torch.float32)
