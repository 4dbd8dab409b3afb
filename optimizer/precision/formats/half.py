"""bf16 and fp16. A layer casts its input down and its result up, and casts between neighbours then cancel."""

from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, is_tensor, operand
from frostfold.precision.format import Calibrated, Format, Trial
from frostfold.precision.formats.marked import as_image, has_kernels, marked
from frostfold.report.advice import NO_CURE
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule

NAME = "cancel-casts"
_HALVES = (torch.bfloat16, torch.float16)
# Every other op stays in fp32: norms, softmax, attention, reductions, exponentials.
_ACTIVATIONS = ops.named("relu relu6 hardtanh leaky_relu gelu silu hardswish")
_MOVES = ops.RESHAPES | ops.PERMUTES | ops.named("slice contiguous pad constant_pad_nd max_pool2d")
_JOINS = ops.named("add mul cat")


class Half(Format):
    """A float of 16 bits. Each layer casts its input down and its result up, and its rules then cancel the casts."""

    def __init__(self, name: str, half: torch.dtype, trial: Trial | None = None) -> None:
        self.name, self.trial, self.rules = name, trial, (cancel_casts, widen_later)
        self._dtype = half

    def layer(self, g: Rewriter, layer: Layer, calibrated: Calibrated | None) -> Node:
        weight = self._rounded(g, layer.weight)
        bias = None if layer.bias is None else self._rounded(g, layer.bias)
        source = build.cast(g, layer.input, self._dtype)
        if has_kernels(layer):
            result = marked(g, layer, {}, input=source, weight=as_image(g, layer, weight), bias=bias)
        else:
            result = replace(layer, input=source, weight=weight, bias=bias).build(g, checked=False)
        return build.cast(g, result, torch.float32)

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node:
        return build.cast(g, build.clone_with_input(g, node, self._rounded(g, table)), torch.float32)

    def _rounded(self, g: Rewriter, weight: Node) -> Node:
        reason = f"the weight is not finite in {str(self._dtype).removeprefix('torch.')}"
        cure = "bf16 has a wider range." if self._dtype == torch.float16 else NO_CURE
        g.require_within(weight, torch.finfo(self._dtype).max, reason, cure)
        return build.cast(g, weight, self._dtype)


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
