"""Runs a program on real inputs, and shows each layer's input to an observer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from frostfold.graph.cases import Case
from frostfold.graph.nodes import restore_order
from frostfold.graph.scratch import Scratch
from frostfold.precision.instrumented import InstrumentedProgram
from frostfold.precision.layers import fp32_layers
from frostfold.precision.observers import MinMax
from frostfold.rewriting.rewriter import Rewriter


class Calibrator:
    """A program with an observer on the input of each layer that can change precision."""

    def __init__(self, g: Rewriter, new_observer: Callable[[Scratch], MinMax]) -> None:
        restore_order(g.program.graph)
        self.g, self.scratch = g, Scratch()
        self.layers = {layer.node.name: layer for layer in fp32_layers(g) if not layer.geometry.transposed}
        self.observers = {name: new_observer(self.scratch) for name in self.layers}
        self.program = InstrumentedProgram(g.program, [layer.node for layer in self.layers.values()], self.scratch)
        #: All that it has run on.
        self.cases: list[Case] = []

    @torch.no_grad()
    def calibrate(self, cases: list[Case]) -> None:
        for case in cases:
            self.program(case, {name: partial(self._record, name) for name in self.layers})
            self.cases.append(case)

    def _record(self, name: str, x: Tensor) -> None:
        if x.numel():
            axis = self.layers[name].axis
            self.observers[name].record(x.movedim(axis, -1).reshape(-1, x.shape[axis]))
