"""Gives each linear and conv layer the kernel that measured fastest."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import (
    channels_last_order,
    ignores_input_layout,
    inverse,
    is_channels_last,
    is_contiguous,
    is_in_order,
)
from frostfold.graph.nodes import aten, dtype, example_shape, fake, is_static, operand, rank, shape
from frostfold.graph.tensors import channels_last
from frostfold.report.advice import NO_GAIN
from frostfold.report.records import KernelChoice
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, Rule
from frostfold.rewriting.rules import siblings
from frostfold.targets.cpu.epilogues import has_epilogue
from frostfold.targets.cpu.onednn import PLAIN, mkldnn
from frostfold.targets.cpu.problems import (
    AS_PRODUCT,
    ATEN,
    ONEDNN,
    ONEDNN_TRANSPOSED,
    Problem,
    as_2d,
    calls_to_time,
    conv_arguments,
    conv_op,
    problems_of,
)
from frostfold.targets.tuning import Timings, Tuner

NAME = "cpu-kernel"
#: What runs a layer under `frostfold.load`, whichever kernel the file holds.
_LOADED = "engine"

# Among other convs, leaving channels-last costs two conversions, so there ATen must win clearly.
_CONV_HANDICAP = 1.5
_FARTHEST_NEIGHBOUR = 8
# What an elementwise op costs: for a call, and for each element.
_ELEMENTWISE_MICROSECONDS = (2.0, 2.5e-4)


@dataclass(frozen=True)
class _Choice:
    problem: Problem
    kernel: str
    timings: Timings


def is_lowerable(layer: Layer) -> bool:
    on_cpu = fake(layer.node).device.type == "cpu" and torch.backends.mkldnn.is_available()
    geometry = layer.geometry
    if not on_cpu or dtype(layer.node) != torch.float32 or 0 in example_shape(layer.node) or rank(layer.node) < 1:
        return False
    # oneDNN's transposed conv cannot pad its output by more than it crops.
    fits = geometry.padding is not None and all(map(int.__le__, geometry.output_padding, geometry.padding))
    return not layer.kernel or (fits and layer.axis == 1 and is_static(geometry.stride))


def _timings(tuner: Tuner, problem: Problem) -> Timings:
    """Empty once the time for measuring is used up."""
    measured = tuner.measure(repr(problem.part), partial(calls_to_time, problem.part)) or {}
    return {kernel: round(time * problem.parts, 1) for kernel, time in measured.items()}


def _choose(tuner: Tuner, problems: list[Problem], aten_handicap: float = 1.0) -> _Choice:
    """The kernel that is fastest in stock torch. Each problem has an equal say, and a tie goes to ATen."""
    measured = [timings for problem in problems if (timings := _timings(tuner, problem))]
    if not measured:
        return _Choice(problems[0], ATEN, {})
    cost = {kernel: math.prod(each[kernel] for each in measured) ** (1 / len(measured)) for kernel in measured[0]}
    cost[ATEN] *= aten_handicap
    return _Choice(problems[0], min(cost, key=cost.__getitem__), measured[0])


def _is_among_convs(g: Rewriter, layer: Layer) -> bool:
    """Whether the conv reads channels-last, or soon hands its layout on to another conv."""
    if is_channels_last(fake(layer.input)):
        return True
    readers = set(layer.node.users)
    for _ in range(_FARTHEST_NEIGHBOUR):
        if any((other := read_layer(g, reader)) and other.kernel for reader in readers):
            return True
        readers = {user for reader in readers if not ignores_input_layout(reader) for user in reader.users}
    return False


def merging_rule(tuner: Tuner) -> Rule:
    """Sibling linears merge if one wide product beats several with their epilogues. Convs would lose channels-last."""
    declined: dict[Node, int] = {}  # with the number of readers that its input had then

    def merge_if_faster(g: Rewriter, node: Node) -> Replacement:
        if declined.get(node) == len(operand(node).users):
            return None
        layers = siblings.mergeable(g, node)
        if not layers or not is_lowerable(layers[0]):
            return siblings.merged(g, layers) if layers else None

        def microseconds(channels: int) -> float:
            choice = _choose(tuner, problems_of(layers[0], channels)[:1])
            return choice.timings.get(choice.kernel, math.inf)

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
    """The rule that gives layers their kernels, and the record of what it chose."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._chosen: dict[Node, _Choice] = {}
        self.rule = Rule(NAME, LAYERS, False, self._lower)

    def choices(self) -> list[KernelChoice]:
        """A layer that is still in the graph has kept ATen's kernel, by choice or because the other was refused."""
        counts = Counter(
            (str(choice.problem), choice.kernel if node._erased else ATEN) for node, choice in self._chosen.items()
        )
        timings = {str(choice.problem): choice.timings for choice in self._chosen.values()}
        return [
            KernelChoice(label, count, kernel, _LOADED, timings[label]) for (label, kernel), count in counts.items()
        ]

    def _lower(self, g: Rewriter, node: Node) -> Replacement:
        layer = read_layer(g, node)
        if layer is None or not is_lowerable(layer):
            return None
        if layer.kernel and is_contiguous(fake(layer.input)) and all(map(ops.loses_precision_by_layout, node.users)):
            raise Refusal("its result would be converted straight back from channels-last", NO_GAIN)
        handicap = _CONV_HANDICAP if layer.kernel and _is_among_convs(g, layer) else 1.0
        choice = self._chosen[node] = _choose(self._tuner, problems_of(layer), handicap)
        if choice.kernel == ATEN:
            return None
        result = _emit(g, layer, choice.kernel, relayout=True)
        if g.fits(result):
            return result
        # A shared weight keeps the layout that its other readers need, with which oneDNN may no longer win.
        stays_transposed = not layer.kernel and choice.problem.is_transposed
        kernel = ONEDNN_TRANSPOSED if stays_transposed else ONEDNN
        self._chosen[node] = replace(choice, kernel=kernel)
        if choice.timings[kernel] > handicap * choice.timings[ATEN]:
            return None
        return _emit(g, layer, kernel, relayout=False)


def _dense(g: Rewriter, node: Node) -> Node:
    return node if is_contiguous(fake(node)) else g.call(aten.contiguous.default, node)


def _product(g: Rewriter, source: Node, weight: Node, bias: Node | None, transposed: bool | None) -> Node:
    """With `transposed` None, the weight keeps its layout if it is dense.

    A weight with gaps would send oneDNN to its reference kernel, a thousand times slower.
    """
    if transposed is None:
        transposed = is_in_order(fake(weight), [1, 0]) and not is_contiguous(fake(weight))
    if not transposed:
        weight = _dense(g, weight)
    elif not is_in_order(fake(weight), [1, 0]):
        weight = build.transpose(g, _dense(g, build.transpose(g, weight)))
    return g.call(mkldnn._linear_pointwise.default, source, weight, bias, *PLAIN)


def _emit(g: Rewriter, layer: Layer, kernel: str, *, relayout: bool) -> Node:
    source, weight = layer.input, layer.weight
    bias = None if layer.bias is None else _dense(g, layer.bias)
    if not layer.kernel:
        return _product(g, source, weight, bias, kernel == ONEDNN_TRANSPOSED if relayout else None)
    if kernel == AS_PRODUCT:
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
    result = g.call(conv_op(geometry), source, weight, bias, *conv_arguments(geometry), *PLAIN)
    return g.call(aten.squeeze.dim, result, 2) if len(layer.kernel) == 1 else result
