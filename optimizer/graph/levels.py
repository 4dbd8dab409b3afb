"""How the input of an int8 layer is quantized. The fields of `Levels` are what the layer's mark stores."""

import math
from dataclasses import dataclass

#: Activations take the levels from 0 to this.
TOP = 255


@dataclass(frozen=True)
class Levels:
    """A value x gets the level `round(x / step) + zero`. With a `step` of zero, each token gets a step of its own."""

    zero: int
    step: float = 0.0
    #: The step that would have covered all of calibration. It exceeds `step` if the observer clips.
    widest: float = 0.0


def step_for(low: float, high: float, zero: int) -> float:
    """The smallest step at which the levels cover this range."""
    if zero == 0:
        return math.inf if low < 0 else max(high / TOP, 0.0)
    return max(high / (TOP - zero), -low / zero)
