"""Runs a program on real inputs, and shows each layer's input to an observer."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from frostfold.graph.cases import Case
from frostfold.graph.nodes import restore_order
from frostfold.precision.format import Format
from frostfold.precision.instrumented import InstrumentedProgram
from frostfold.precision.layers import fp32_layers
from frostfold.precision.observers import MinMax
from frostfold.rewriting.rewriter import Rewriter


class Calibrator:
    """A program with an observer on the input of each layer that one of the formats calibrates."""

    def __init__(self, g: Rewriter, formats: Sequence[Format], new_observer: Callable[[], MinMax]) -> None:
        restore_order(g.program.graph)
        self.g, self.formats = g, formats
        observed = (layer for layer in fp32_layers(g) if any(each.calibrates(layer) for each in formats))
        self.layers = {layer.node.name: layer for layer in observed}
        self.observers = {name: new_observer() for name in self.layers}
        self.program = InstrumentedProgram(g.program, [layer.node for layer in self.layers.values()])
        #: All that it has run on.
        self.cases: list[Case] = []

    def calibrate(self, cases: list[Case]) -> None:
        for case in cases:
            self.program(case, {name: partial(self._record, name) for name in self.layers})
            self.cases.append(case)

    def _record(self, name: str, x: Tensor) -> None:
        if x.numel():
            self.observers[name].record(x.movedim(self.layers[name].axis, -1).flatten(0, -2))
