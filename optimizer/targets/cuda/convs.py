"""Channels-last for all 2d convs or for none, as measured."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.devices import finishing
from frostfold.graph.nodes import aten, dtype, example_shape, shape
from frostfold.report.records import KernelChoice
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, Rule
from frostfold.targets.tuning import Contestants, Timings, Tuner

NAME = "cuda-conv"
_FIRST, _LAST = "channels-first", "channels-last"
_LAYOUTS = {_FIRST: torch.contiguous_format, _LAST: torch.channels_last}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CALLS_IN_A_ROW = 10


@dataclass(frozen=True)
class _Problem:
    input: tuple[int, ...]
    weight: tuple[int, ...]
    arguments: tuple[Any, ...]
    dtype: torch.dtype


def _read_conv(g: Rewriter, node: Node) -> Layer | None:
    layer = read_layer(g, node)
    if layer is None or len(layer.kernel) != 2 or layer.axis != 1 or dtype(node) not in _DTYPES:
        return None
    is_plain = not layer.geometry.transposed and layer.geometry.padding is not None
    return layer if is_plain and 0 not in example_shape(node) else None


def _problem_of(layer: Layer) -> _Problem:
    geometry = layer.geometry
    arguments = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    return _Problem(example_shape(layer.input), shape(layer.weight), arguments, dtype(layer.node))


def calls_to_time(problem: _Problem, device: str) -> Contestants:
    def in_layout(layout: torch.memory_format) -> Callable[[], Any]:
        x, weight = (
            torch.ones(sizes, dtype=problem.dtype, device=device).to(memory_format=layout)
            for sizes in (problem.input, problem.weight)
        )
        return finishing(partial(_repeat, partial(torch.conv2d, x, weight, None, *problem.arguments)), device)

    return {name: [in_layout(layout)] for name, layout in _LAYOUTS.items()}


def _repeat(kernel: Callable[[], Any]) -> None:
    for _ in range(_CALLS_IN_A_ROW):
        kernel()


class Lowering:
    """Times every conv first, since the layout is chosen for the network as a whole."""

    def __init__(self, g: Rewriter, tuner: Tuner, device: str) -> None:
        found = {node: _problem_of(layer) for node in g.program.graph.nodes if (layer := _read_conv(g, node))}
        self._problems = Counter(found.values())
        measured = {each: tuner.measure(repr(each), partial(calls_to_time, each, device)) for each in self._problems}
        self._timings: dict[_Problem, Timings] = {each: timings for each, timings in measured.items() if timings}
        self._layout = min(_LAYOUTS, key=self._total)
        self._waiting = set(found) if self._layout == _LAST else set()
        self.rule = Rule(NAME, LAYERS, False, self._lower)

    def _total(self, layout: str) -> float:
        return sum(timings[layout] * self._problems[each] for each, timings in self._timings.items())

    def choices(self) -> list[KernelChoice]:
        kernel = f"cuDNN {self._layout}"
        return [
            KernelChoice(
                f"conv {each.input} * {each.weight}",
                self._problems[each],
                kernel,
                kernel,
                {name: round(total / _CALLS_IN_A_ROW, 1) for name, total in timings.items()},
            )
            for each, timings in self._timings.items()
        ]

    def _lower(self, g: Rewriter, node: Node) -> Replacement:
        """A conv takes its layout from its weight."""
        layer = _read_conv(g, node) if node in self._waiting else None
        if layer is None:
            return None
        weight = g.call(aten.clone.default, layer.weight, memory_format=torch.channels_last)
        return replace(layer, weight=weight).build(g, checked=False)
