"""`auto`: takes the steps that save the most time for their error, as far as the measured error allows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from frostfold.precision.sites import BF16, FP32, INT8

# A step down must save this share of the layer's time: its timing leaves out epilogues and neighbours' casts.
_LEAST_SAVING = {BF16: 0.0, INT8: 0.1}
_ROUNDS = 3


@dataclass(frozen=True)
class Tradeoff:
    """For each precision of one layer: its time, and the outputs' error if no other layer changes."""

    microseconds: Mapping[str, float]
    errors: Mapping[str, float]


def choose(layers: Mapping[str, Tradeoff], error_of: Callable[[dict[str, str]], float], aim: float) -> dict[str, str]:
    """The precision of each layer that leaves fp32."""
    taken: list[tuple[str, str]] = []
    steps = _steps(layers, aim)

    def choices(count: int) -> dict[str, str]:
        return dict(sorted([*taken, *steps[:count]], key=lambda step: step[1] == INT8))

    for _ in range(_ROUNDS):
        count = bisect_left(range(1, len(steps) + 1), True, key=lambda n: not error_of(choices(n)) <= aim)
        # The step that broke the budget may be a large one, with room left for smaller ones after it.
        taken, steps = [*taken, *steps[:count]], steps[count + 1 :]
    return choices(0)


def _steps(layers: Mapping[str, Tradeoff], aim: float) -> list[tuple[str, str]]:
    """The best bargain first. The errors of separate layers add up as squares."""
    prices = {}
    for name, layer in layers.items():
        time, error = layer.microseconds.get(FP32, 0.0), 0.0
        for precision in (BF16, INT8):
            new_time, new_error = layer.microseconds.get(precision, time), layer.errors[precision]
            if new_time < time * (1 - _LEAST_SAVING[precision]) and new_error <= aim:
                prices[name, precision] = (new_error**2 - error**2) / (time - new_time)
                time, error = new_time, new_error
    return sorted(prices, key=prices.__getitem__)
