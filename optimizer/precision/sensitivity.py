"""Fits each format to each calibrated layer, and measures what it would cost and save there."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from frostfold.graph.nodes import example_shape, shape
from frostfold.graph.scratch import PACKED_ALLOWANCE, Scratch
from frostfold.precision.calibration import Calibrator
from frostfold.precision.format import FP32, Fit, LayerFunction
from frostfold.precision.formats import FP32_TRIAL
from frostfold.precision.observers import MinMax
from frostfold.precision.search import Tradeoff
from frostfold.rewriting.matchers.layers import Layer
from frostfold.targets.tuning import Timings, Tuner, this_processor
from frostfold.verification.compare import relative_error

# Each layer is tried alone on as many inputs as this many multiplications in all allow.
_MULTIPLICATIONS = 2e12
_MOST_ALONE, _MOST_TOGETHER = 6, 24
# Over all the formats that are tried: two for bf16, and one for int8.
_PACKED_BYTES_PER_WEIGHT = 3


class Sensitivity:
    """Layers go by the names of their nodes, which are the same each time that a program is rewritten.

    A layer that some format cannot be fitted to has neither fits nor a tradeoff.
    """

    def __init__(self, calibrator: Calibrator, progress: Callable[[str], None]) -> None:
        self._calibrator = calibrator
        self._cases = calibrator.cases[:: math.ceil(len(calibrator.cases) / _MOST_TOGETHER)]
        self._trials = {FP32: FP32_TRIAL} | {each.name: each.trial for each in calibrator.formats if each.trial}
        weight_count = sum(math.prod(shape(layer.weight)) for layer in calibrator.layers.values())
        self._scratch = Scratch() if _PACKED_BYTES_PER_WEIGHT * weight_count > PACKED_ALLOWANCE else None

        #: By layer, and then by format.
        self.fits: dict[str, dict[str, Fit]] = {}
        self._functions: dict[str, dict[str, LayerFunction]] = {}
        with torch.no_grad():
            for name, layer in calibrator.layers.items():
                self._fit(layer, calibrator.observers[name])
        self._expected = [self._run(position, {}) for position in range(len(self._cases))]

        tuner = Tuner(progress, this_processor())
        times = {name: self._microseconds(tuner, name) for name in self._functions}
        tuner.save()
        progress("Trying layers")
        work = len(self._functions) * sum(map(_multiplications, calibrator.layers.values()))
        count = min(max(int(_MULTIPLICATIONS / max(work, 1)), 1), _MOST_ALONE, len(self._cases))
        tried = [position * len(self._cases) // count for position in range(count)]
        self.tradeoffs = {name: Tradeoff(times[name], self._errors_alone(name, tried)) for name in self._functions}

    def _fit(self, layer: Layer, observer: MinMax) -> None:
        g, formats = self._calibrator.g, self._calibrator.formats
        stored = self._calibrator.program.weight_of(layer.node) if g.constants.is_final(layer.weight) else None
        weight = g.value(layer.weight) if stored is None else stored
        if weight is None or not observer.is_usable or not math.isfinite(weight.sum()):
            return
        fits = {}
        for each in formats:
            if each.needs_calibration:
                fit = each.fit(layer, weight, observer) if each.calibrates(layer) else None
                if fit is None:
                    return
                fits[each.name] = fit
        self.fits[layer.node.name] = fits
        if any(each.trial for each in formats):
            bias = None if layer.bias is None else g.value(layer.bias)
            self._functions[layer.node.name] = {
                precision: trial.function(layer, weight, bias, fits.get(precision), self._scratch)
                for precision, trial in self._trials.items()
            }

    def _microseconds(self, tuner: Tuner, name: str) -> Timings:
        """For each format that the processor has kernels for. Empty once the time for measuring is used up."""
        layer, fits = self._calibrator.layers[name], self.fits[name]
        offered = {precision: trial.benchmark(layer, fits.get(precision)) for precision, trial in self._trials.items()}
        benchmarks = {precision: benchmark for precision, benchmark in offered.items() if benchmark}
        key = "precisions " + " ".join(f"{precision}: {each.key}" for precision, each in benchmarks.items())
        timings = tuner.measure(key, lambda: {precision: each.set_up() for precision, each in benchmarks.items()})
        return {precision: timings[precision] * each.scale for precision, each in benchmarks.items() if timings}

    def _run(self, position: int, changed: Mapping[str, LayerFunction]) -> list[Tensor]:
        functions = {name: changed.get(name, each[FP32]) for name, each in self._functions.items()}
        return self._calibrator.program(self._cases[position], functions)

    def _error(self, position: int, changed: Mapping[str, LayerFunction]) -> float:
        return max(map(relative_error, self._expected[position], self._run(position, changed)), default=0.0)

    def _errors_alone(self, name: str, positions: list[int]) -> dict[str, float]:
        """The outputs' error with only this layer in each format.

        The whole program is run for the coarsest format only. A finer one gets that error times the ratio between the
        two formats' errors in the layer's own result.
        """
        functions = self._functions[name]
        _, *finer, coarsest = functions
        ratios = defaultdict(list)

        def coarse_layer(x: Tensor) -> Tensor:
            result = functions[coarsest](x)
            if finer:
                exact = functions[FP32](x)
                coarse_error = max(relative_error(exact, result), 1e-9)
                for precision in finer:
                    ratios[precision].append(relative_error(exact, functions[precision](x)) / coarse_error)
            return result

        squares = (self._error(position, {name: coarse_layer}) ** 2 for position in positions)
        error = math.sqrt(statistics.fmean(squares))
        estimates = {precision: error * statistics.median(ratios[precision]) for precision in finer}
        return {FP32: 0.0, **estimates, coarsest: error}

    def error_of(self, choices: Mapping[str, str]) -> float:
        """With these layers in these formats, at worst over the calibration inputs."""
        changed = {name: self._functions[name][precision] for name, precision in choices.items()}
        return max(self._error(position, changed) for position in range(len(self._cases)))


def _multiplications(layer: Layer) -> int:
    return math.prod(example_shape(layer.node)) * math.prod(shape(layer.weight)[1:])
