"""Calibrates a program's layers on real inputs, and measures what each precision of each would cost and save."""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from frostfold.graph.nodes import example_shape, shape
from frostfold.graph.sample_inputs import Case
from frostfold.graph.scratch import PACKED_ALLOWANCE, Scratch
from frostfold.precision import schemes, sites, trials
from frostfold.precision.instrumented import InstrumentedProgram
from frostfold.precision.observers import MinMax
from frostfold.precision.search import Tradeoff
from frostfold.precision.sites import BF16, FP32, INT8
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.targets.tuning import Tuner, this_processor
from frostfold.verification.compare import relative_error

# Each layer is tried alone on as many inputs as this many multiplications in all allow.
_MULTIPLICATIONS = 2e12
_MOST_ALONE, _MOST_TOGETHER = 6, 24


class Calibrator:
    """A program with an observer on the input of each layer that int8 could serve."""

    def __init__(self, g: Rewriter, observer: Callable[[], MinMax]) -> None:
        self.g = g
        self.layers = {layer.node.name: layer for layer in sites.fp32_layers(g) if sites.has_kernels(layer)}
        self.observers = {name: observer() for name in self.layers}
        self.probe = InstrumentedProgram(g.program, [layer.node for layer in self.layers.values()])
        self.cases: list[Case] = []

    def calibrate(self, cases: list[Case]) -> None:
        for case in cases:
            self.probe(case, {name: partial(self._record, name) for name in self.layers})
            self.cases.append(case)

    def _record(self, name: str, x: Tensor) -> None:
        if x.numel():
            self.observers[name].record(x.movedim(self.layers[name].axis, -1).flatten(0, -2))


class Sensitivity:
    """Layers go by the names of their nodes, which are the same each time that a program is rewritten."""

    def __init__(self, watch: Calibrator, progress: Callable[[str], None]) -> None:
        self._probe, self._cases = watch.probe, watch.cases[:: math.ceil(len(watch.cases) / _MOST_TOGETHER)]
        self.schemes: dict[str, schemes.Scheme] = {}
        self._versions: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {}
        # A packed weight takes two bytes in bf16, and one in int8.
        is_large = 3 * sum(math.prod(shape(layer.weight)) for layer in watch.layers.values()) > PACKED_ALLOWANCE
        self._scratch = Scratch() if is_large else None
        for name, layer in watch.layers.items():
            self._prepare(watch.g, layer, watch.observers[name])
        self._expected = [self._run(case, {}) for case in self._cases]

        tuner = Tuner(progress, this_processor())
        times = {name: trials.microseconds(tuner, watch.layers[name], self.schemes[name]) for name in self.schemes}
        tuner.save()
        progress("Trying layers")
        work = len(self.schemes) * sum(map(_multiplications, watch.layers.values()))
        count = min(max(int(_MULTIPLICATIONS / max(work, 1)), 1), _MOST_ALONE, len(self._cases))
        tried = [position * len(self._cases) // count for position in range(count)]
        self.tradeoffs = {name: Tradeoff(times[name], self._errors_alone(name, tried)) for name in self.schemes}

    def _prepare(self, g: Rewriter, layer: Layer, observer: MinMax) -> None:
        stored = self._probe.weight_of(layer.node) if g.constants.is_final(layer.weight) else None
        weight = g.value(layer.weight) if stored is None else stored
        bias = None if layer.bias is None else g.value(layer.bias)
        if weight is None or not observer.is_usable or not math.isfinite(weight.sum()):
            return
        if layer.kernel and not observer.levels().step:  # its input was all zeros
            return
        with torch.no_grad():
            scheme = self.schemes[layer.node.name] = (
                schemes.for_conv(observer, weight, layer.geometry.groups)
                if layer.kernel
                else schemes.for_linear(observer, weight)
            )
            self._versions[layer.node.name] = trials.versions(layer, weight, bias, scheme, self._scratch)

    def _run(self, case: Case, changed: Mapping[str, Callable[[Tensor], Tensor]]) -> list[Tensor]:
        return self._probe(case, {name: changed.get(name, each[FP32]) for name, each in self._versions.items()})

    def _error(self, position: int, changed: Mapping[str, Callable[[Tensor], Tensor]]) -> float:
        outputs = self._run(self._cases[position], changed)
        return max(map(relative_error, self._expected[position], outputs), default=0.0)

    def _errors_alone(self, name: str, positions: list[int]) -> dict[str, float]:
        """bf16's is int8's, scaled by how the two compare at the layer itself. That halves the runs."""
        versions, ratios = self._versions[name], []

        def quantized(x: Tensor) -> Tensor:
            exact, half, result = (versions[precision](x) for precision in (FP32, BF16, INT8))
            ratios.append(relative_error(exact, half) / max(relative_error(exact, result), 1e-9))
            return result

        error = math.sqrt(statistics.fmean(self._error(position, {name: quantized}) ** 2 for position in positions))
        return {FP32: 0.0, BF16: error * statistics.median(ratios), INT8: error}

    def error_of(self, choices: Mapping[str, str]) -> float:
        """At worst over the calibration inputs."""
        changed = {name: self._versions[name][precision] for name, precision in choices.items()}
        return max(self._error(position, changed) for position in range(len(self._cases)))


def _multiplications(layer: Layer) -> int:
    return math.prod(example_shape(layer.node)) * math.prod(shape(layer.weight)[1:])
