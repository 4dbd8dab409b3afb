"""Batch norm, add, sub, mul, div and neg with constants, read as `x * scale + shift`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_tensor, packet, rank, shape
from frostfold.report.advice import CAST_THE_INPUT
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import FLOATS
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal

AFFINES = ops.named("add sub rsub mul div true_divide neg batch_norm")


@dataclass(frozen=True)
class Affine:
    """An op that scales and shifts one varying value, `input`, and keeps its shape and dtype."""

    node: Node
    input: Node
    #: The axes along which the scale or shift varies.
    axes: tuple[int, ...]

    @property
    def shifts(self) -> bool:
        return packet(self.node) in (aten.add, aten.sub, aten.rsub, aten.batch_norm)

    def require_no_conversion(self, g: Rewriter) -> None:
        """Before it is merged into what follows: `x / 255` is also what makes floats of a uint8 image."""
        if not g.sure_dtypes.follows(self.node, self.input):
            raise Refusal("it would also convert an input of another dtype than the example's", CAST_THE_INPUT)

    def vectors(self, g: Rewriter, channels: int) -> tuple[Node | None, Node | None]:
        """The scale and shift for each channel, in at least fp32. None for a scale of one or a shift of zero."""
        wide = torch.promote_types(dtype(self.node), torch.float32)

        def vector(constant: Any) -> Node:
            if not isinstance(constant, Node):
                return g.call(aten.full.default, [channels], float(constant), dtype=wide, device=fake(self.node).device)
            flat = build.reshape(g, build.cast(g, constant, wide), (fake(constant).numel(),))
            if fake(flat).device != fake(self.node).device:
                flat = g.call(aten._to_copy.default, flat, device=fake(self.node).device)
            return flat if shape(flat) == (channels,) else g.call(aten.repeat.default, flat, [channels])

        op, given = packet(self.node), arguments(self.node)
        if op is aten.neg:
            return vector(-1), None
        if op is aten.batch_norm:
            scale = g.call(aten.rsqrt.default, g.call(aten.add.Tensor, vector(given["running_var"]), given["eps"]))
            if given["weight"] is not None:
                scale = build.multiply(g, scale, vector(given["weight"]))
            centre = build.multiply(g, vector(given["running_mean"]), scale)
            if given["bias"] is None:
                return scale, g.call(aten.neg.default, centre)
            return scale, g.call(aten.sub.Tensor, vector(given["bias"]), centre)

        input_is_first = given["self"] is self.input
        constant = vector(given["other" if input_is_first else "self"])
        if op is aten.mul:
            return constant, None
        if not self.shifts:
            return g.call(aten.reciprocal.default, constant), None
        alpha = given["alpha"]
        factors = {aten.add: (1, alpha), aten.sub: (1, -alpha), aten.rsub: (-alpha, 1)}[op]
        of_input, of_constant = factors if input_is_first else reversed(factors)
        return None if of_input == 1 else vector(of_input), build.multiply(g, constant, of_constant)


def read_affine(g: Rewriter, node: Any) -> Affine | None:
    op = g.op(node)
    if op not in AFFINES or not is_tensor(node) or dtype(node) not in FLOATS:
        return None
    given = arguments(node)
    varying = [value for value in given.values() if not g.is_constant(value)]
    if len(varying) != 1 or not is_tensor(varying[0]) or given.get("rounding_mode"):
        return None
    source = varying[0]
    if shape(source) != shape(node) or dtype(source) != dtype(node):
        return None
    if op is aten.batch_norm:
        uses_statistics = not given["training"] and given["running_mean"] is not None and source is given["input"]
        return Affine(node, source, (1,) if shape(node)[1] != 1 else ()) if uses_statistics else None
    if op in (aten.div, aten.true_divide) and source is not given["self"]:
        return None
    constants = [value for value in node.all_input_nodes if value is not source]
    axes = (rank(node) - rank(value) + dim for value in constants for dim, size in enumerate(shape(value)) if size != 1)
    return Affine(node, source, tuple(axes))
