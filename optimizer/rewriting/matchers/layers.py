"""Linear, conv and transposed conv with constant weights, read as one kind of thing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.geometry import Geometry
from frostfold.graph.nodes import arguments, aten, dtype, inherit_origin, is_static, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal

_TRANSPOSED = ops.named("conv_transpose1d conv_transpose2d conv_transpose3d")
LAYERS = ops.named("linear conv1d conv2d conv3d convolution _convolution") | _TRANSPOSED
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# A weight below this cannot move a result by a representable amount, whatever the activations are.
_NEGLIGIBLE = 1e-12
_LARGEST_SHIFT = {torch.float64: 1e6, torch.float32: 100.0, torch.float16: 8.0, torch.bfloat16: 4.0}


@dataclass(frozen=True)
class Layer:
    """A linear layer, conv or transposed conv whose weight and bias are constant and have the dtype of its input.

    A rule changes fields with `dataclasses.replace`, and `build` then makes the op.
    """

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    geometry: Geometry

    @property
    def kernel(self) -> tuple[int, ...]:
        return shape(self.weight)[2:]

    @property
    def axis(self) -> int:
        """Where the channels are, in the input and in the result."""
        return rank(self.node) - 1 - len(self.kernel)

    @property
    def channels(self) -> int:
        return int(shape(self.node)[self.axis])

    @property
    def is_padded(self) -> bool:
        return self.geometry.padding is None or any(self.geometry.padding)

    @property
    def is_pointwise(self) -> bool:
        """Whether it mixes all channels at each position, and does nothing else."""
        geometry = self.geometry
        spreads = any(extent != 1 for extent in (*self.kernel, *geometry.stride))
        return not (spreads or self.is_padded or geometry.transposed or geometry.groups != 1)

    def widened(self, g: Rewriter) -> Layer:
        return replace(self, weight=build.widen(g, self.weight), bias=self.bias and build.widen(g, self.bias))

    def scale_weight(self, g: Rewriter, scale: Node, *, outputs: bool) -> Node:
        """The weight, with each output channel (or each input channel) multiplied by its entry of `scale`."""
        sizes, groups = shape(self.weight), self.geometry.groups
        ones = (1,) * len(self.kernel)
        if outputs != self.geometry.transposed:
            return build.multiply(g, self.weight, build.reshape(g, scale, (sizes[0], 1, *ones)))
        if groups == 1:
            return build.multiply(g, self.weight, build.reshape(g, scale, (1, sizes[1], *ones)))
        # The second axis holds one group's channels, and the group follows from the first.
        grouped = build.reshape(g, self.weight, (groups, sizes[0] // groups, *sizes[1:]))
        scaled = build.multiply(g, grouped, build.reshape(g, scale, (groups, 1, sizes[1], *ones)))
        return build.reshape(g, scaled, sizes)

    def response(self, g: Rewriter, constant: Node) -> Node:
        """What the weight makes of an input that is `constant` in each channel, away from any padding."""
        if self.geometry.groups == 1 and not self.kernel:
            return g.call(aten.mv.default, self.weight, constant)
        scaled = self.scale_weight(g, constant, outputs=False)
        return g.call(aten.sum.dim_IntList, scaled, list(range(1, rank(scaled))))

    def require_precise_response(self, g: Rewriter, shift: Node) -> None:
        """A shift may be there to cancel an offset. If it comes after the products, their rounding swamps the rest."""
        reason = "the shift is so large that applying it later would lose precision"
        terms = self.scale_weight(g, shift, outputs=False)
        spread = g.call(aten.linalg_vector_norm.default, terms, 2, list(range(1, rank(terms))))
        cure = "Subtract the offset before the exported program."
        for constant in (shift, spread):
            g.require_within(constant, _LARGEST_SHIFT[dtype(self.node)], reason, cure)

    def build(self, g: Rewriter, *, checked: bool = True) -> Node:
        """The op, with these fields. A weight and bias that were computed in a wider dtype are rounded here.

        Pass `checked=False` if they only rearrange values that are known to fit.
        """
        given, geometry = arguments(self.node), self.geometry
        for name, value in (("weight", self.weight), ("bias", self.bias)):
            if checked and value is not None and value is not given[name]:
                value = narrow(g, value, dtype(self.node))
            given[name] = value
        given["input"] = self.input
        op: Any = self.node.target
        if geometry != _geometry(self.node, shape(arguments(self.node)["weight"])[2:]):
            op = op.overloadpacket.default
            given |= {"padding": list(geometry.padding or ()), "dilation": list(geometry.dilation)}
        built = g.call_by_name(op, given)
        inherit_origin(built, self.node)  # so that reports name the layer, and not what was folded into it
        return built


def narrow(g: Rewriter, wide: Node, to: torch.dtype) -> Node:
    """Round a folded weight to its dtype, unless that loses it."""
    if wide in g.program.tensors:
        return build.cast(g, wide, to)
    limits, name = torch.finfo(to), str(to).removeprefix("torch.")
    # bf16 has the range of fp32, so only fp16 can overflow on weights that are sound.
    cure = "Export the model in float32." if to == torch.float16 else "Look for a NaN, an infinity or a zero divisor."
    g.require_within(wide, limits.max, f"the folded weight is not finite in {name}", cure)
    if limits.tiny > _NEGLIGIBLE and rank(wide) > 1:
        if (value := g.value(wide)) is None:
            raise Refusal(f"other weights could fold to values too small for {name}", cure)
        others = ((axis, *range(2, value.dim())) for axis in (0, 1))
        largest = torch.cat([torch.maximum(value.amax(axes), -value.amin(axes)) for axes in others])  # of each channel
        if bool(((largest < limits.tiny) & (largest > _NEGLIGIBLE)).any()):
            raise Refusal(f"the folded weight is too small for {name}", cure)
    return build.cast(g, wide, to)


def read_layer(g: Rewriter, node: Any) -> Layer | None:
    if g.op(node) not in LAYERS:
        return None
    given = arguments(node)
    weight, bias = given["weight"], given["bias"]
    if not all(map(g.is_constant, node.all_input_nodes[1:])) or not g.is_constant(weight) or node in g.constants:
        return None
    if dtype(node) not in FLOATS or any(dtype(source) != dtype(node) for source in node.all_input_nodes):
        return None
    if rank(weight) < 2 or 0 in shape(weight) or given["input"] in (weight, bias):
        return None
    layer = Layer(node, given["input"], weight, bias, _geometry(node, shape(weight)[2:]))
    is_known = is_static([shape(node)[layer.axis], shape(layer.input)[layer.axis]])
    return layer if is_known and (bias is None or shape(bias) == (layer.channels,)) else None


def _geometry(node: Node, kernel: tuple[int, ...]) -> Geometry:
    given = arguments(node)
    if not kernel:
        return Geometry()

    def each(name: str) -> tuple[int, ...]:
        values = given.get(name) or [0]
        return tuple(values) * len(kernel) if len(values) == 1 else tuple(values)

    padding: tuple[int, ...] | None
    if given["padding"] == "same":
        spans = [step * (extent - 1) for step, extent in zip(each("dilation"), kernel, strict=True)]
        padding = None if any(span % 2 for span in spans) else tuple(span // 2 for span in spans)
    else:
        padding = (0,) * len(kernel) if given["padding"] == "valid" else each("padding")
    transposed = bool(given.get("transposed")) or node.target.overloadpacket in _TRANSPOSED  # type: ignore[union-attr]
    return Geometry(each("stride"), padding, each("dilation"), each("output_padding"), given["groups"], transposed)
