"""`auto`: takes the steps that save the most time for their error, as far as the measured error allows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from frostfold.precision.format import FP32

# Each round runs the whole program. The later ones are only for finding any choice that is within the aim.
_ROUNDS, _MOST_ROUNDS = 3, 7
# Estimates are of the typical error, and the aim is for nearly the worst.
_FIRST_SHARE = 0.6
_CLOSE_ENOUGH = 0.85


@dataclass(frozen=True)
class Option:
    """One precision of one layer: its time, and the outputs' error if no other layer changes."""

    microseconds: float
    error: float


#: For each layer its options by precision: fp32, and then each one that is faster than the one before it.
Ladders = Mapping[str, Mapping[str, Option]]


def choose(layers: Ladders, error_of: Callable[[dict[str, str]], float], aim: float) -> dict[str, str]:
    """The precision of each layer that leaves fp32. Each measurement corrects the scale of the estimates."""
    allowance, tried, passed = aim * _FIRST_SHARE, list[dict[str, str]](), list[dict[str, str]]()
    for count in range(1, _MOST_ROUNDS + 1):
        choices = _within(layers, allowance)
        if choices in passed or not choices:
            break
        error = math.inf if choices in tried else error_of(choices)
        tried.append(choices)
        passed += [choices] if error <= aim else []
        if aim * _CLOSE_ENOUGH <= error <= aim or (passed and count >= _ROUNDS):
            break
        estimate = math.hypot(*(layers[name][precision].error for name, precision in choices.items()))
        factor = aim * (1 + _CLOSE_ENOUGH) / 2 / max(error, 1e-30) if math.isfinite(error) else 0.5
        allowance = estimate * factor * (0.5 if count > _ROUNDS else 1.0)
    return min(passed, key=lambda choices: _microseconds(layers, choices), default={})


def _microseconds(layers: Ladders, choices: Mapping[str, str]) -> float:
    return sum(options[choices.get(name, FP32)].microseconds for name, options in layers.items())


def _within(layers: Ladders, allowance: float) -> dict[str, str]:
    """The best bargains first. The errors of separate layers add up as squares."""
    prices = {}
    for name, options in layers.items():
        for (_, old), (precision, new) in pairwise(options.items()):
            prices[name, precision] = (new.error**2 - old.error**2) / (old.microseconds - new.microseconds)
    choices: dict[str, str] = {}
    left = allowance**2
    for name, precision in sorted(prices, key=prices.__getitem__):
        old, new = layers[name][choices.get(name, FP32)], layers[name][precision]
        if new.microseconds < old.microseconds and new.error**2 - old.error**2 <= left:
            choices[name], left = precision, left - (new.error**2 - old.error**2)
    return choices
