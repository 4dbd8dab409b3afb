"""Tries formats out on the layers of a calibrated program."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from frostfold.graph.cases import Case
from frostfold.graph.nodes import example_shape
from frostfold.precision.calibration import Calibrator
from frostfold.precision.format import FP32, Format, LayerFunction, Specimen
from frostfold.precision.instrumented import for_autograd
from frostfold.precision.layers import run_layer
from frostfold.precision.sensitivity import Errors, errors_alone
from frostfold.verification.compare import deviation, relative_errors

_MOST_CASES = 16


class Trials:
    """Layers go by the names of their nodes, which are the same each time that a program is rewritten.

    Everything is computed when it is first asked for, and then remembered.
    """

    def __init__(self, calibrator: Calibrator, fitted: Collection[Format], progress: Callable[[str], None]) -> None:
        """Only the `fitted` formats learn from calibration."""
        self._calibrator, self._fitted, self._progress = calibrator, fitted, progress
        self._cases = _spaced(calibrator.cases, _MOST_CASES)
        self._fits: dict[tuple[str, str], Any] = {}
        self._functions: dict[tuple[str, str], LayerFunction | None] = {}
        self._errors_alone: Errors = {}
        #: The layers whose weight and input were finite.
        self.specimens = {name: specimen for name in calibrator.layers if (specimen := self._specimen(name))}

    def _specimen(self, name: str) -> Specimen | None:
        calibrator = self._calibrator
        g, layer, observer = calibrator.g, calibrator.layers[name], calibrator.observers[name]
        weight = calibrator.program.weight_of(layer.node)
        weight = calibrator.scratch.hold(g.evaluator.value(layer.weight)) if weight is None else weight
        if not observer.is_usable or not math.isfinite(weight.sum()):
            return None
        bias = None if layer.bias is None else g.evaluator.value(layer.bias).detach()
        return Specimen(layer, for_autograd(weight), bias, observer, calibrator.scratch)

    def size(self, name: str) -> float:
        """That of the layer's input in calibration, beside the example's."""
        observer, layer = self.specimens[name].observer, self.specimens[name].layer
        return observer.count / observer.calls * len(observer.mean) / max(math.prod(example_shape(layer.input)), 1)

    @torch.no_grad()
    def fit(self, name: str, number_format: Format) -> Any:
        key = (name, number_format.name)
        if key not in self._fits and number_format in self._fitted:
            self._fits[key] = number_format.fit(self.specimens[name])
        return self._fits.get(key)

    @torch.no_grad()
    def function(self, name: str, number_format: Format) -> LayerFunction | None:
        key = (name, number_format.name)
        if key not in self._functions:
            self._functions[key] = number_format.emulate(self.specimens[name], self.fit(name, number_format))
        return self._functions[key]

    def errors_alone(self, candidates: Mapping[str, Sequence[Format]], most_cases: int = _MOST_CASES) -> Errors:
        """For the formats that can be emulated. The candidates must be the same on every call."""
        if not self._errors_alone:
            self._progress("Fitting layers")
            functions = {name: self._functions_of(name, formats) for name, formats in candidates.items()}
            self._progress("Weighing layers")
            self._errors_alone = errors_alone(self._calibrator.program, _spaced(self._cases, most_cases), functions)
        return self._errors_alone

    def _functions_of(self, name: str, formats: Sequence[Format]) -> dict[str, LayerFunction]:
        specimen = self.specimens[name]
        exact = partial(run_layer, specimen.layer, weight=specimen.weight, bias=specimen.bias)
        return {FP32: exact} | {each.name: function for each in formats if (function := self.function(name, each))}

    @cached_property
    def _expected(self) -> list[list[Tensor]]:
        hold = self._calibrator.scratch.hold
        return [list(map(hold, self._calibrator.program(case, {}))) for case in self._cases]

    @torch.no_grad()
    def errors(self, choices: Mapping[str, Format]) -> list[float]:
        """With these layers in these formats: the worst output's, on each calibration input."""
        changed = {name: function for name, each in choices.items() if (function := self.function(name, each))}
        by_case = (
            list(map(deviation, expected, self._calibrator.program(case, changed)))
            for case, expected in zip(self._cases, self._expected, strict=True)
        )
        by_output = map(relative_errors, zip(*by_case, strict=True))
        return list(map(max, zip(*by_output, strict=True)))


def _spaced(cases: Sequence[Case], most: int) -> Sequence[Case]:
    count = min(most, len(cases))
    return [cases[position * len(cases) // count] for position in range(count)]
