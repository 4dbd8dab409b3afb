"""Gives each linear and conv layer the kernel that measured fastest."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import channels_last_order, inverse, is_channels_last, is_contiguous, is_in_order
from frostfold.graph import marks
from frostfold.graph.geometry import Geometry
from frostfold.graph.nodes import aten, dtype, example_shape, fake, inherit_origin, is_static, operand, rank, shape
from frostfold.graph.tensors import channels_last
from frostfold.report.records import KernelChoice
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, Rule
from frostfold.rewriting.rules import siblings
from frostfold.runtime.onednn import kernels
from frostfold.runtime.onednn.epilogues import CONVS
from frostfold.runtime.onednn.kernels import PLAIN, Problem, mkldnn
from frostfold.targets.cpu.epilogues import has_epilogue
from frostfold.targets.tuning import Timings, Tuner

NAME = "cpu-kernel"

# Beyond these the ranking of kernels no longer changes, and timing them would only take longer.
_MOST_ROWS, _MOST_MULTIPLICATIONS = 512, 2_000_000_000
_DYNAMIC_ROWS = (1, 16, 256)
# Leaving channels-last costs two conversions, so ATen must win a conv clearly.
_CONV_HANDICAP = 1.5
_ELEMENTWISE_MICROSECONDS = (2.0, 2.5e-4)  # for a call, and for each element


@dataclass(frozen=True)
class _Choice:
    stored: str
    loaded: str
    timings: Timings


def is_lowerable(layer: Layer) -> bool:
    on_cpu = fake(layer.node).device.type == "cpu" and torch.backends.mkldnn.is_available()
    geometry = layer.geometry
    if not on_cpu or dtype(layer.node) != torch.float32 or 0 in example_shape(layer.node) or rank(layer.node) < 1:
        return False
    # oneDNN's transposed conv cannot pad its output by more than it crops.
    fits = geometry.padding is not None and all(map(int.__le__, geometry.output_padding, geometry.padding))
    return not layer.kernel or (fits and layer.axis == 1 and is_static(geometry.stride))


def _has_choice(layer: Layer) -> bool:
    """A linear layer in half precision stays ATen's in the file, and may be packed at load."""
    if dtype(layer.node) == torch.float32 or layer.kernel:
        return is_lowerable(layer)
    return kernels.has_onednn(dtype(layer.node)) and 0 not in example_shape(layer.node)


def as_2d(geometry: Geometry) -> Geometry:
    if len(geometry.stride) != 1:
        return geometry
    ones: Any = {name: (1, *getattr(geometry, name)) for name in ("stride", "dilation")}
    zeros: Any = {name: (0, *getattr(geometry, name)) for name in ("padding", "output_padding")}
    return replace(geometry, **ones, **zeros)


def _with_height(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:2], 1, sizes[2]) if len(sizes) == 3 else sizes


def problems_of(layer: Layer, channels: int | None = None) -> list[Problem]:
    """The layer at the example's sizes and, if it is a linear layer with dynamic rows, at others."""
    sizes, weight, is_dynamic = example_shape(layer.input), shape(layer.weight), not is_static(shape(layer.input))
    if layer.kernel:
        problem = Problem(_with_height(sizes), _with_height(weight), as_2d(layer.geometry), is_dynamic)
        batch = max(1, min(sizes[0], _MOST_MULTIPLICATIONS * sizes[0] // max(problem.multiplications, 1)))
        return [replace(problem, input=(batch, *problem.input[1:]))]
    rows = [min(math.prod(sizes[:-1]), _MOST_ROWS), *(_DYNAMIC_ROWS if is_dynamic else ())]
    weight, is_transposed = (channels or weight[0], weight[1]), not is_contiguous(fake(layer.weight))
    rows = [max(1, min(count, 4 * _MOST_MULTIPLICATIONS // math.prod(weight))) for count in rows]
    return [
        Problem((count, weight[1]), weight, Geometry(), is_dynamic, is_transposed, dtype(layer.node))
        for count in dict.fromkeys(rows)
    ]


def _choose(tuner: Tuner, problems: list[Problem]) -> _Choice:
    """What the file holds must not lose to ATen under stock torch. Of those, the best in both uses together wins."""
    timed = (
        each.from_part(tuner.measure(repr(each.part), partial(kernels.calls_to_time, each.part))) for each in problems
    )
    measured = list(filter(None, timed))
    if not measured:
        return _Choice(kernels.ATEN, kernels.ATEN, {})
    # Each size has an equal say, at the scale of the example's.
    cost = {name: math.prod(t[name] for t in measured) ** (1 / len(measured)) for name in measured[0]}
    if len(problems[0].weight) == 2:
        packed = min(
            (kernels.ATEN, kernels.ONEDNN_PACKED, kernels.MKL_PACKED), key=lambda name: cost.get(name, math.inf)
        )
        pairs = [
            (kernels.ATEN, packed),
            (kernels.ONEDNN, kernels.ONEDNN_PACKED),
            (kernels.ONEDNN_TRANSPOSED, kernels.ONEDNN_PACKED),
        ]
    else:
        cost[kernels.ATEN] *= _CONV_HANDICAP
        pairs = [
            (kernels.ATEN, kernels.ATEN),
            (kernels.ONEDNN, kernels.ONEDNN_PACKED),
            (kernels.AS_PRODUCT, kernels.AS_PRODUCT_PACKED),
        ]
    allowed = (pair for pair in pairs if cost.get(pair[0], math.inf) <= cost[kernels.ATEN])
    return _Choice(*min(allowed, key=lambda pair: cost[pair[0]] + cost[pair[1]]), measured[0])


def merging_rule(tuner: Tuner) -> Rule:
    """Sibling linears merge if one wide product beats several with their epilogues. Convs would lose channels-last."""
    declined: dict[Node, int] = {}  # with the number of readers that its input had then

    def merge_if_faster(g: Rewriter, node: Node) -> Replacement:
        if declined.get(node) == len(operand(node).users):
            return None
        layers = siblings.mergeable(g, node)
        if not layers or not _has_choice(layers[0]):
            return siblings.merged(g, layers) if layers else None

        def microseconds(channels: int) -> float:
            choice = _choose(tuner, problems_of(layers[0], channels)[:1])
            return choice.timings.get(choice.loaded, math.inf)

        per_call, per_element = _ELEMENTWISE_MICROSECONDS
        rows = problems_of(layers[0])[0].input[0]
        unfused = sum(per_call + per_element * rows * layer.channels for layer in layers if has_epilogue(g, layer.node))
        together = microseconds(sum(layer.channels for layer in layers)) + unfused
        # A tie goes to the merge, after which the views and rotations of its pieces merge too.
        if together <= 1.05 * sum(microseconds(layer.channels) for layer in layers):
            return siblings.merged(g, layers)
        declined.update({layer.node: len(layer.input.users) for layer in layers})
        return None

    return Rule(siblings.merge_siblings.name, frozenset({aten.linear}), False, merge_if_faster)


class Lowering:
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._chosen: dict[Node, tuple[str, _Choice]] = {}
        self.rule = Rule(NAME, LAYERS, False, self._lower)

    def choices(self) -> list[KernelChoice]:
        counts = Counter((label, choice.stored, choice.loaded) for label, choice in self._chosen.values())
        timings = {label: choice.timings for label, choice in self._chosen.values()}
        return [
            KernelChoice(label, count, stored, loaded, timings[label])
            for (label, stored, loaded), count in counts.items()
        ]

    def _lower(self, g: Rewriter, node: Node) -> Replacement:
        layer = read_layer(g, node)
        if layer is None or not _has_choice(layer):
            return None
        if layer.kernel and is_contiguous(fake(layer.input)) and all(map(ops.loses_precision_by_layout, node.users)):
            raise Refusal(
                "its result would be converted straight back from channels-last",
                "Nothing to gain: it is faster as it is.",
            )
        problems = problems_of(layer)
        choice = _choose(self._tuner, problems)
        result = None
        if choice.stored != kernels.ATEN:
            result = _emit(g, layer, choice.stored, relayout=True)
            if not g.fits(result):  # a shared weight keeps the layout that its other readers need
                choice = replace(choice, stored=kernels.ONEDNN)
                result = _emit(g, layer, choice.stored, relayout=False)
        elif choice.loaded != kernels.ATEN and (layer.bias is None or is_contiguous(fake(layer.bias))):
            marks.PACKED_KERNEL.set(node, choice.loaded)
        self._chosen[node] = (str(problems[0]), choice)
        return result


def _dense(g: Rewriter, node: Node) -> Node:
    return node if is_contiguous(fake(node)) else g.call(aten.contiguous.default, node)


def _product(g: Rewriter, source: Node, weight: Node, bias: Node | None, transposed: bool | None) -> Node:
    """A weight with gaps would send oneDNN to its reference kernel, a thousand times slower."""
    if transposed is None:
        transposed = is_in_order(fake(weight), [1, 0]) and not is_contiguous(fake(weight))
    if not transposed:
        weight = _dense(g, weight)
    elif not is_in_order(fake(weight), [1, 0]):
        weight = build.transpose(g, _dense(g, build.transpose(g, weight)))
    return g.call(mkldnn._linear_pointwise.default, source, weight, bias, *PLAIN)


def _emit(g: Rewriter, layer: Layer, kernel: str, *, relayout: bool) -> Node:
    source, weight, bias = layer.input, layer.weight, layer.bias and _dense(g, layer.bias)
    if not layer.kernel:
        return _product(g, source, weight, bias, kernel == kernels.ONEDNN_TRANSPOSED if relayout else None)
    if kernel == kernels.AS_PRODUCT:
        order = channels_last_order(rank(source))
        for dim, step in enumerate(layer.geometry.stride, 2):
            source = g.call(aten.slice.Tensor, source, dim, None, None, step) if step > 1 else source
        result = _product(g, build.permute(g, source, order), build.reshape(g, weight, shape(weight)[:2]), bias, True)
        return build.permute(g, result, inverse(order))
    if len(layer.kernel) == 1:
        source, weight = (g.call(aten.unsqueeze.default, value, 2) for value in (source, weight))
    layout, geometry = channels_last(rank(source)), as_2d(layer.geometry)
    if not is_channels_last(fake(source)):
        source = g.call(aten.contiguous.default, source, memory_format=layout)
    weight = g.call(aten.clone.default, weight, memory_format=layout) if relayout else _dense(g, weight)
    result = g.call(kernels.conv_op(geometry), source, weight, bias, *kernels.conv_arguments(geometry), *PLAIN)
    return g.call(aten.squeeze.dim, result, 2) if len(layer.kernel) == 1 else result


def guard_dtypes(g: Rewriter) -> None:
    """ATen refuses a uint8 image for an fp32 conv. oneDNN would compute in uint8."""
    graph = g.program.graph
    convs = [node for node in graph.nodes if g.op(node) in CONVS]
    for source, conv in {operand(conv): conv for conv in reversed(convs)}.items():
        if source not in g.sure_dtypes:
            with graph.inserting_before(conv):
                check = graph.call_function(aten._assert_tensor_metadata.default, (source,), {"dtype": dtype(source)})
            check.meta["val"] = None
            inherit_origin(check, conv)
            g.constants.add(check)
