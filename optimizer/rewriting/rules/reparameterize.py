"""Any network of layers, scales and sums over one input is a single layer: LoRA, DoRA, RepVGG, stacked linears."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from frostfold.graph.geometry import Geometry
from frostfold.graph.nodes import ancestors, arguments, aten, dtype, fake, is_tensor, shape
from frostfold.report.advice import NO_CURE, NO_GAIN
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.binary_folding import scale_outputs

_LARGEST_NETWORK = 32


def _linear_inputs(g: Rewriter, node: Node) -> list[Node] | None:
    """The values that `node` is an affine function of, if it is one."""
    if (part := read_layer(g, node) or read_affine(g, node)) is not None:
        return [part.input]
    if g.op(node) not in (aten.add, aten.sub) or len(node.args) != 2 or not all(map(is_tensor, node.args)):
        return None
    alike = all((shape(term), dtype(term)) == (shape(node), dtype(node)) for term in node.all_input_nodes)
    varies = not any(map(g.is_constant, node.args)) and g.is_constant(arguments(node)["alpha"])
    return node.all_input_nodes if alike and varies else None


def _network(g: Rewriter, root: Node, wanted_layers: int) -> tuple[Node, list[Node]] | None:
    """The nearest value that `root` is an affine function of, with the nodes in between. Nothing else reads those."""
    inside: dict[Node, list[Node]] = {}
    frontier = [root]
    while len(inside) < _LARGEST_NETWORK:
        private = (node for node in frontier if node is root or all(user in inside for user in node.users))
        step = next(((node, inputs) for node in private if (inputs := _linear_inputs(g, node))), None)
        if step is None:
            return None
        inside[step[0]] = step[1]
        frontier = [node for node in dict.fromkeys([*frontier, *step[1]]) if node not in inside]
        if len(frontier) == 1 and sum(g.op(node) in LAYERS for node in inside) >= wanted_layers:
            return frontier[0], [node for node in ancestors([root], lambda n: inside.get(n, [])) if node in inside]
    return None


def _cost(layer: Layer) -> int:
    return math.prod(shape(layer.weight))


def _identity(g: Rewriter, like: Layer, source: Node) -> Layer:
    """The layer that returns its input, in the groups of `like`."""
    groups, ones = like.geometry.groups, (1,) * len(like.kernel)
    width = shape(source)[like.axis] // groups
    wide = build.widen(g, like.weight)
    eye = g.call(aten.eye.default, width, dtype=dtype(wide), device=fake(wide).device)
    weight = build.reshape(g, g.call(aten.repeat.default, eye, [groups, 1]), (groups * width, width, *ones))
    return Layer(like.node, source, weight, None, Geometry(ones, (0,) * len(ones), ones, (0,) * len(ones), groups))


def _compose(g: Rewriter, outer: Layer, inner: Layer) -> Layer:
    """B (A x + a) + b = (B A) x + (B a + b)"""
    if not outer.is_pointwise or inner.geometry.groups != 1:
        raise Refusal("only a linear layer or a 1x1 conv merges with an ungrouped layer before it", NO_CURE)
    if inner.bias:
        outer.require_precise_response(g, inner.bias)
    sizes = shape(inner.weight)
    mixer = build.reshape(g, outer.weight, shape(outer.weight)[:2])
    product = g.call(aten.mm.default, mixer, build.reshape(g, inner.weight, (sizes[0], math.prod(sizes[1:]))))
    bias = build.add(g, outer.bias, inner.bias and g.call(aten.mv.default, mixer, inner.bias))
    return replace(inner, weight=build.reshape(g, product, (outer.channels, *sizes[1:])), bias=bias)


class _Taps(NamedTuple):
    """A kernel along one dimension."""

    extent: int
    padding: int
    dilation: int

    @property
    def offset(self) -> int:
        """Twice the distance of its centre from the position that it computes."""
        return 2 * self.padding - self.dilation * (self.extent - 1)


def _common_taps(left: Layer, right: Layer, dim: int) -> _Taps:
    """Those of the larger kernel, if the smaller one can be padded to match it."""
    small, large = sorted(
        _Taps(layer.kernel[dim], (layer.geometry.padding or ())[dim], layer.geometry.dilation[dim])
        for layer in (left, right)
    )
    is_centred = small.offset == large.offset and (large.extent - small.extent) % 2 == 0
    if not is_centred or (small.extent > 1 and small.dilation != large.dilation):
        raise Refusal("the branches' kernels do not line up", "Give both the same centre and dilation.")
    return large


def _sum(g: Rewriter, left: Layer, right: Layer, factor: float) -> Layer:
    """Kernels are padded with zeros to one size, around a common centre."""
    if left.geometry.padding is None or right.geometry.padding is None:
        raise Refusal("a branch pads unevenly", "Pad both sides alike.")
    if (left.geometry.stride, left.geometry.groups) != (right.geometry.stride, right.geometry.groups):
        raise Refusal("the branches differ in stride or groups", "Give both the same stride and groups.")
    taps = [_common_taps(left, right, dim) for dim in range(len(left.kernel))]
    kernel = [each.extent for each in taps]

    def padded(layer: Layer) -> Node:
        margins = [(full - own) // 2 for full, own in zip(kernel, layer.kernel, strict=True) for _ in range(2)]
        return g.call(aten.constant_pad_nd.default, layer.weight, margins[::-1]) if any(margins) else layer.weight

    weight = g.call(aten.add.Tensor, padded(left), build.multiply(g, padded(right), factor))
    bias = build.add(g, left.bias, right.bias and build.multiply(g, right.bias, factor))
    padding, dilation = tuple(each.padding for each in taps), tuple(each.dilation for each in taps)
    geometry = replace(left.geometry, padding=padding, dilation=dilation)
    return replace(left, weight=weight, bias=bias, geometry=geometry)


def _collapse(g: Rewriter, root: Node, wanted_layers: int) -> Replacement:
    """One layer in the place of the network that ends in `root`, if that holds at least `wanted_layers`."""
    network = _network(g, root, wanted_layers)
    if network is None:
        return None
    source, nodes = network
    layers = {node: layer for node in nodes if (layer := read_layer(g, node))}
    first = next(iter(layers.values()))
    if any(layer.geometry.transposed or len(layer.kernel) != len(first.kernel) for layer in layers.values()):
        return None
    affines = [affine for node in nodes if (affine := read_affine(g, node))]
    if any(affine.axes not in ((), (first.axis,)) for affine in affines):
        return None
    # A layer that reads the source raises on another dtype, as the merged one will.
    if all(layer.input is not source for layer in layers.values()):
        for affine in affines:
            affine.require_no_conversion(g)
    budget = sum(map(_cost, layers.values()))
    # An estimate from below, to spare building what cannot pay.
    _require_less_work(shape(root)[first.axis] * shape(source)[first.axis] // first.geometry.groups, budget)
    merged = _as_one_layer(g, source, nodes, layers)
    _require_less_work(_cost(merged), budget)
    return merged.build(g)


def _require_less_work(cost: int, budget: int) -> None:
    if cost > budget:
        raise Refusal("one layer would do more work than these together", NO_GAIN)


def _as_one_layer(g: Rewriter, source: Node, nodes: list[Node], layers: dict[Node, Layer]) -> Layer:
    """Write each node in turn as one layer on `source`, and return the last."""
    first = next(iter(layers.values()))
    forms: dict[Node, Layer] = {}

    def form(node: Node) -> Layer:
        return forms[node] if node is not source else _identity(g, first, source)

    for node in nodes:
        if node in layers:
            layer = layers[node].widened(g)
            forms[node] = layer if layer.input is source else _compose(g, layer, form(layer.input))
        elif affine := read_affine(g, node):
            forms[node] = scale_outputs(g, form(affine.input), *affine.vectors(g, shape(node)[first.axis]))
        else:
            given = arguments(node)
            factor = given["alpha"] * (1 if g.op(node) is aten.add else -1)
            forms[node] = _sum(g, form(given["self"]), form(given["other"]), factor)
    return forms[nodes[-1]]


@rule("merge-branches", (aten.add, aten.sub), exact=False)
def merge_branches(g: Rewriter, node: Node) -> Replacement:
    return _collapse(g, node, 1) if len(_linear_inputs(g, node) or ()) == 2 else None


@rule("merge-consecutive", LAYERS, exact=False)
def merge_consecutive(g: Rewriter, node: Node) -> Replacement:
    layer = read_layer(g, node)
    if layer is None or not layer.is_pointwise:
        return None
    inner = read_layer(g, layer.input)
    return _collapse(g, node, 2) if inner and inner.geometry.groups == 1 else None


RULES = (merge_branches, merge_consecutive)
