"""Quantizing ops become ATen's arithmetic on floats, which the engine fuses and which needs no other library."""

import torch
from torch.fx import Node

from frostfold.graph import marks
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_getitem, is_tensor, op_name, operand, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.quantization import CHOOSERS, DEQUANTIZERS, QUANTIZERS, Grid, read_grid
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule

NAME = "plain-quantization"


class Spelling:
    """Builds levels, scales and zeros as floats, in the very steps that the libraries take."""

    def __init__(self, g: Rewriter) -> None:
        self._g = g
        self._chosen: dict[Node, tuple[Node, Node] | None] = {}

    def floats(self, node: Node, to: torch.dtype) -> Node:
        """The node's value in a dtype that holds it."""
        return build.cast(self._g, self.spelled(node) or node, to)

    def spelled(self, node: Node) -> Node | None:
        """None unless the node is the result of an op that quantizes or chooses a grid, perhaps reshaped."""
        g, result = self._g, None
        if g.op(node) is aten.reshape:
            result = self.spelled(operand(node))
        elif grid := read_grid(g, node, QUANTIZERS):
            result = self._levels(grid, is_torchao=op_name(node.target).startswith("torchao"))
        elif is_getitem(node) and (pair := self._choice(operand(node))):
            result = pair[bool(node.args[1])]
        return result and build.reshape(g, result, shape(node))

    def _levels(self, grid: Grid, *, is_torchao: bool) -> Node | None:
        g, scale, zero = self._g, grid.scale, grid.zero
        if not is_torchao and dtype(grid.input) != torch.float32:
            return None
        if isinstance(scale, Node):
            scale = self.spelled(scale) or scale
            inverse = g.call(aten.reciprocal.default, grid.per_block(g, scale))
            inverse = inverse if is_torchao else build.cast(g, inverse, torch.float32)
        else:
            inverse = 1.0 / scale
        steps = g.call(aten.round.default, g.call(aten.mul.Tensor, grid.blocks(g, grid.input), inverse))
        if isinstance(zero, Node) and not dtype(zero).is_floating_point:
            zero = grid.per_block(g, self.floats(zero, dtype(steps)))
        elif not isinstance(zero, int):
            return None
        levels = g.call(aten.clamp.default, g.call(aten.add.Tensor, steps, zero), grid.low, grid.high)
        marks.ON_GRID.set(levels := self._without_nans(levels), 1.0)
        return levels

    def _without_nans(self, levels: Node) -> Node:
        """A cast to a byte turns them into zeros."""
        return self._g.call(aten.masked_fill.Scalar, levels, self._g.call(aten.ne.Tensor, levels, levels), 0)

    def _choice(self, node: Node) -> tuple[Node, Node] | None:
        if node not in self._chosen:
            grid = read_grid(self._g, node, CHOOSERS)
            self._chosen[node] = self._choose(grid, arguments(node)) if grid else None
        return self._chosen[node]

    def _choose(self, grid: Grid, given: dict[str, object]) -> tuple[Node, Node] | None:
        g, mapping = self._g, given.get("mapping_type", "ASYMMETRIC")
        within = [dim for dim, (_, is_within) in enumerate(grid.split) if is_within]
        is_known = mapping in ("SYMMETRIC", "ASYMMETRIC") and (
            "mapping_type" in given or dtype(grid.input) == torch.float32
        )
        if not is_known or not within:
            return None
        blocks, span = grid.blocks(g, grid.input), float(grid.high - grid.low)
        least = torch.finfo(dtype(blocks)).tiny if given["eps"] is None else given["eps"]
        if mapping == "SYMMETRIC":
            extent = g.call(aten.amax.default, g.call(aten.abs.default, blocks), within, True)
            scale = g.call(aten.clamp.default, g.call(aten.div.Tensor, extent, span / 2), least)
            middle = int((grid.high + grid.low + 1) / 2)
            zero = g.call(aten.full.default, [], middle, dtype=dtype(scale), device=fake(scale).device)
            zero = g.call(aten.expand.default, zero, [build.size(g, size, scale) for size in shape(scale)])
        else:
            low = g.call(aten.clamp.default, g.call(aten.amin.default, blocks, within, True), None, 0)
            high = g.call(aten.clamp.default, g.call(aten.amax.default, blocks, within, True), 0)
            scale = g.call(aten.div.Tensor, g.call(aten.sub.Tensor, high, low), span)
            scale = g.call(aten.clamp.default, scale, least)
            zero = g.call(aten.rsub.Scalar, g.call(aten.round.default, g.call(aten.div.Tensor, low, scale)), grid.low)
            zero = self._without_nans(g.call(aten.clamp.default, zero, grid.low, grid.high))
        to = given.get("scale_dtype")
        return build.cast(g, scale, to) if isinstance(to, torch.dtype) else scale, zero


@rule(NAME, DEQUANTIZERS, exact=True)
def spell_out_dequantize(g: Rewriter, node: Node) -> Replacement:
    """(level - zero) * scale. The levels stay floats if they were only just made."""
    grid = read_grid(g, node, DEQUANTIZERS)
    if grid is None:
        return None
    spelling, is_torchao = Spelling(g), op_name(node.target).startswith("torchao")
    if not is_torchao and (dtype(node) != torch.float32 or spelling.spelled(grid.input) is None):
        return None  # torch has the op, and the engine could do nothing with it
    steps = grid.blocks(g, spelling.floats(grid.input, dtype(node)))
    is_whole = not isinstance(grid.zero, Node) or not dtype(grid.zero).is_floating_point
    scale, zero = grid.scale, grid.zero
    if isinstance(zero, Node):
        zero = grid.per_block(g, spelling.floats(zero, dtype(node)))
    if isinstance(scale, Node):
        scale = spelling.spelled(scale) or scale
        scale = grid.per_block(g, scale if is_torchao else build.cast(g, scale, dtype(node)))
    if zero is not None:
        steps = g.call(aten.sub.Tensor, steps, zero)
    values = g.call(aten.mul.Tensor, steps, scale)
    if is_whole and dtype(node) == torch.float32:
        marks.ON_GRID.set(steps, 1.0)
        if isinstance(scale, float) and scale > 0:
            marks.ON_GRID.set(values, scale)
    return build.cast(g, build.reshape(g, values, shape(node)), dtype(node))


@rule(NAME, [name for name in (*QUANTIZERS, *CHOOSERS) if name.startswith("torchao")], exact=True)
def spell_out_the_rest(g: Rewriter, node: Node) -> Replacement:
    """Levels, scales and zeros that something else reads."""
    spelling, replacements = Spelling(g), {}
    for result in [node] if is_tensor(node) else list(node.users):
        if (spelled := spelling.spelled(result)) is None:
            return None
        replacements[result] = build.cast(g, spelled, dtype(result))
    return replacements
