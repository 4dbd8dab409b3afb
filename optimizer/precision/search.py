"""`auto`: takes the steps that save the most time for their error, as far as the measured error allows."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from frostfold.precision.format import FP32

# Each round runs the whole program on every input. Those after the usual ones only look for any choice that passes.
_USUAL_ROUNDS, _MOST_ROUNDS = 4, 8
# Estimates are of the typical error, and the aim is for nearly the worst.
_FIRST_SHARE = 0.7
_CLOSE_ENOUGH = 0.8
# A step that takes the whole of the squared error must save this share of the program's time, and others in proportion.
_LEAST_WORTH = 0.05


@dataclass(frozen=True)
class Option:
    """One precision of one layer: its time, and the outputs' error if no other layer changes."""

    microseconds: float
    error: float


#: For each layer, its options by precision. One of them is fp32.
Options = Mapping[str, Mapping[str, Option]]
#: The precision of each layer that leaves fp32.
Choices = dict[str, str]


@dataclass(frozen=True, order=True)
class _Step:
    #: The squared error that it adds, for each microsecond that it saves.
    price: float
    layer: str
    end: str


def choose(layers: Options, error_of: Callable[[Choices], float], aim: float) -> Choices:
    """The fastest choices that measured within the aim. Each measurement corrects the scale of the estimates."""
    least_time = sum(min(option.microseconds for option in options.values()) for options in layers.values())
    steps = sorted(step for name, options in layers.items() for step in _steps(name, options))
    allowance, measured = aim * _FIRST_SHARE, list[tuple[Choices, float]]()
    for count in range(1, _MOST_ROUNDS + 1):
        worthwhile = [step for step in steps if step.price * _LEAST_WORTH * least_time <= allowance**2]
        choices = _within(layers, worthwhile, allowance)
        error = next((error for tried, error in measured if tried == choices), None)
        if error is None:
            error = error_of(choices) if choices else 0.0
            measured.append((choices, error))
        has_passed = any(error <= aim for _, error in measured)
        if aim * _CLOSE_ENOUGH <= error <= aim or (has_passed and count >= _USUAL_ROUNDS):
            break
        if not error:
            allowance *= 2
            continue
        estimate = math.hypot(*(layers[name][precision].error for name, precision in choices.items()))
        factor = aim * (1 + _CLOSE_ENOUGH) / 2 / error if math.isfinite(error) else 0.5
        allowance = estimate * factor * (0.5 if count >= _USUAL_ROUNDS else 1.0)
    passed = (choices for choices, error in measured if error <= aim)
    return min(passed, key=lambda choices: _microseconds(layers, choices), default={})


def _microseconds(layers: Options, choices: Choices) -> float:
    return sum(options[choices.get(name, FP32)].microseconds for name, options in layers.items())


def _steps(layer: str, options: Mapping[str, Option]) -> Iterator[_Step]:
    """From fp32 on, always to the faster option with the lowest price. So prices never fall."""
    start = FP32
    while True:
        old = options[start]
        faster = ((end, new) for end, new in options.items() if new.microseconds < old.microseconds)
        steps = [
            _Step((new.error**2 - old.error**2) / (old.microseconds - new.microseconds), layer, end)
            for end, new in faster
        ]
        if not steps:
            return
        yield min(steps)
        start = min(steps).end


def _within(layers: Options, steps: list[_Step], allowance: float) -> Choices:
    """Takes each step that still fits. The errors of separate layers add up as squares."""
    choices: Choices = {}
    left = allowance**2
    for step in steps:
        old, new = (layers[step.layer][each] for each in (choices.get(step.layer, FP32), step.end))
        if new.microseconds < old.microseconds and new.error**2 - old.error**2 <= left:
            choices[step.layer], left = step.end, left - (new.error**2 - old.error**2)
    return choices
