"""Channels-last for all 2d convs or for none, and cuDNN's fused ReLU and residual add for each, as measured."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.devices import finishing
from frostfold.graph.nodes import aten, dtype, example_shape, is_tensor, shape
from frostfold.report.records import KernelChoice
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, Rule
from frostfold.targets.tuning import Timings, Tuner

NAME = "cuda-conv"
_LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}
_FUSED = " fused"
_CALLS_IN_A_ROW = 10


@dataclass(frozen=True)
class _Problem:
    input: tuple[int, ...]
    weight: tuple[int, ...]
    arguments: tuple[Any, ...]
    dtype: torch.dtype
    epilogue: str  # "", "relu" or "add relu"


@dataclass(frozen=True)
class _Conv:
    """A 2d conv, with the last node of its epilogue and the residual that the epilogue adds."""

    layer: Layer
    problem: _Problem
    last: Node
    residual: Node | None


def _read(g: Rewriter, node: Node) -> _Conv | None:
    layer = read_layer(g, node)
    if layer is None or len(layer.kernel) != 2 or layer.axis != 1 or dtype(node) not in (torch.float32, torch.float16):
        return None
    geometry = layer.geometry
    if geometry.transposed or geometry.padding is None or 0 in example_shape(node):
        return None
    last, residual, epilogue = node, None, ""
    user = next(iter(node.users))
    if len(node.users) == 1 and g.private_op(user) is aten.add and not user.kwargs and len(user.all_input_nodes) == 2:
        other = next(source for source in user.all_input_nodes if source is not node)
        if is_tensor(other) and (shape(other), dtype(other)) == (shape(node), dtype(node)):
            residual, user = other, next(iter(user.users))
    if len(node.users) == 1 and g.op(user) is aten.relu:
        last, epilogue = user, "add relu" if residual else "relu"
    arguments = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    problem = _Problem(example_shape(layer.input), shape(layer.weight), arguments, dtype(node), epilogue)
    return _Conv(layer, problem, last, residual)


def _fused(call: Callable[..., Any], problem: _Problem, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
    *extents, groups = problem.arguments
    if problem.epilogue == "relu":
        return call(aten.cudnn_convolution_relu.default, x, weight, bias, *map(list, extents), groups)
    return call(aten.cudnn_convolution_add_relu.default, x, weight, residual, 1, bias, *map(list, extents), groups)


def calls_to_time(problem: _Problem, device: str) -> dict[str, list[Callable[[], Any]]]:
    kernels: dict[str, Callable[[], Any]] = {}
    for name, layout in _LAYOUTS.items():
        x, weight = (
            torch.ones(s, dtype=problem.dtype, device=device).to(memory_format=layout)
            for s in (problem.input, problem.weight)
        )
        conv = partial(torch.conv2d, x, weight, bias := weight.new_zeros(len(weight)), *problem.arguments)
        residual = conv()
        steps: dict[str, Callable[..., Any]] = {
            "": lambda conv, _: conv(),
            "relu": lambda conv, _: conv().relu_(),
            "add relu": lambda conv, other: conv().add_(other).relu_(),
        }
        kernels[name] = partial(steps[problem.epilogue], conv, residual)
        fused = partial(_fused, operator.call, problem, weight=weight, bias=bias, residual=residual)
        if problem.epilogue and _keeps_nan(partial(fused, torch.full_like(x, math.nan))):
            kernels[name + _FUSED] = partial(fused, x)
    return {name: [finishing(partial(_repeat, kernel), device)] for name, kernel in kernels.items()}


def _repeat(kernel: Callable[[], Any]) -> None:
    for _ in range(_CALLS_IN_A_ROW):
        kernel()


def _keeps_nan(kernel: Callable[[], torch.Tensor]) -> bool:
    try:
        return bool(kernel().isnan().any())
    except RuntimeError:  # cuDNN has no fused kernel for this shape
        return False


class Lowering:
    """Times every conv first, since the layout is chosen for the network as a whole."""

    def __init__(self, g: Rewriter, tuner: Tuner, device: str) -> None:
        found = {node: conv.problem for node in g.program.graph.nodes if (conv := _read(g, node))}
        self._problems = Counter(found.values())
        self._waiting = set(found)
        measured = {each: tuner.measure(repr(each), partial(calls_to_time, each, device)) for each in self._problems}
        self._timings: dict[_Problem, Timings] = {each: timings for each, timings in measured.items() if timings}
        self._layout = min(_LAYOUTS, key=self._total)
        self.rule = Rule(NAME, LAYERS, False, self._lower)

    def _best(self, problem: _Problem, layout: str) -> str:
        timings = self._timings.get(problem, {})
        return min((layout, layout + _FUSED), key=lambda name: timings.get(name, math.inf))

    def _total(self, layout: str) -> float:
        return sum(times[self._best(each, layout)] * self._problems[each] for each, times in self._timings.items())

    def choices(self) -> list[KernelChoice]:
        return [
            KernelChoice(
                f"conv {each.input} * {each.weight} {each.epilogue}".strip(),
                self._problems[each],
                kernel := f"cuDNN {self._best(each, self._layout)}",
                kernel,
                {name: round(total / _CALLS_IN_A_ROW, 1) for name, total in timings.items()},
            )
            for each, timings in self._timings.items()
        ]

    def _lower(self, g: Rewriter, node: Node) -> Replacement:
        conv = _read(g, node) if node in self._waiting else None
        if conv is None:
            return None
        layer, problem, layout = conv.layer, conv.problem, _LAYOUTS[self._layout]
        is_fused = self._best(problem, self._layout).endswith(_FUSED)
        if not is_fused and layout is torch.contiguous_format:
            return None
        # A conv takes its layout from its weight, but the fused kernels want every operand in the same one.
        weight = g.call(aten.clone.default, layer.weight, memory_format=layout)
        if not is_fused:
            return replace(layer, weight=weight).build(g, checked=False)
        x = g.call(aten.contiguous.default, layer.input, memory_format=layout)
        residual = (
            None if conv.residual is None else g.call(aten.contiguous.default, conv.residual, memory_format=layout)
        )
        return {conv.last: _fused(g.call, problem, x, weight, layer.bias, residual)}
