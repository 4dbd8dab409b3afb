"""`auto`: takes the steps that save the most time for their error, as far as the measured error allows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from frostfold.precision.format import FP32

_ROUNDS = 3


@dataclass(frozen=True)
class Tradeoff:
    """For each precision of one layer: its time, and the outputs' error if no other layer changes."""

    microseconds: Mapping[str, float]
    errors: Mapping[str, float]


def choose(
    layers: Mapping[str, Tradeoff],
    ladder: Mapping[str, float],
    error_of: Callable[[dict[str, str]], float],
    aim: float,
) -> dict[str, str]:
    """The precision of each layer that leaves fp32.

    `ladder` has the formats from the finest to the coarsest, each with the share of time that a step to it must save.
    """
    taken: list[tuple[str, str]] = []
    steps, rungs = _steps(layers, ladder, aim), list(ladder)

    def choices(count: int) -> dict[str, str]:
        """With the next `count` steps taken too. Of a layer's steps, the one to the coarsest format holds."""
        return dict(sorted([*taken, *steps[:count]], key=lambda step: rungs.index(step[1])))

    def is_over_aim(count: int) -> bool:
        return not error_of(choices(count)) <= aim  # a NaN is over, too

    for _ in range(_ROUNDS):
        count = bisect_left(range(1, len(steps) + 1), True, key=is_over_aim)
        # The step that broke the budget may be a large one, with room left for smaller ones after it.
        taken, steps = [*taken, *steps[:count]], steps[count + 1 :]
    return choices(0)


def _steps(layers: Mapping[str, Tradeoff], ladder: Mapping[str, float], aim: float) -> list[tuple[str, str]]:
    """Each is a layer and a format, the best bargain first. The errors of separate layers add up as squares."""
    prices = {}
    for name, layer in layers.items():
        time, error = layer.microseconds.get(FP32, 0.0), 0.0
        for precision, least_saving in ladder.items():
            new_time, new_error = layer.microseconds.get(precision, time), layer.errors[precision]
            if new_time < time * (1 - least_saving) and new_error <= aim:
                prices[name, precision] = (new_error**2 - error**2) / (time - new_time)
                time, error = new_time, new_error
    return sorted(prices, key=prices.__getitem__)
