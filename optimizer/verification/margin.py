"""From the errors on a few inputs to the error that nearly all others from the same source stay within."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, median, variance

#: The share of new inputs that the bound is for.
COVERAGE = 0.99
#: From about this many inputs on, more narrow the margin by little.
PLENTY = 32

# The bound predicts this share, so that most samples reach `COVERAGE`, and not only the average one.
_PREDICTED = 0.995
# A few errors may lie close by chance. So their logarithms get this much more variance, divided by their number.
_UNSEEN_VARIANCE = 0.04
_FEWEST_DEGREES = 5


def error_bound(held_out: Sequence[float], fitted: Sequence[float] = ()) -> float:
    """Takes one error for each input, and assumes that they are log-normal. Never less than the largest of them.

    `fitted` has those on the inputs that calibration saw. They show the spread, but may all lie too low.
    """
    errors = [*held_out, *fitted]
    if not all(map(math.isfinite, errors)):
        return math.inf
    if not any(errors):
        return 0.0
    # An error that happens to be near zero says nothing about large ones, but its logarithm would widen the spread.
    floor = median(filter(None, errors)) / 2
    unseen, seen = ([math.log(max(error, floor)) for error in part] for part in (held_out, fitted))
    flattery = max(fmean(unseen) - fmean(seen), 0.0) if unseen and seen else 0.0
    sample, count = unseen + [value + flattery for value in seen], len(errors)
    spread = math.sqrt((variance(sample) if count > 1 else 0.0) + _UNSEEN_VARIANCE / count)
    deviations = _student_quantile(_PREDICTED, max(count - 1, _FEWEST_DEGREES)) * math.sqrt(1 + 1 / count)
    return max(math.exp(fmean(sample)) * math.exp(min(deviations * spread, 100)), *errors)


def _student_quantile(share: float, degrees: int) -> float:
    """By Wallace's approximation, which is within 1% from five degrees of freedom on."""
    normal = NormalDist().inv_cdf(share) * (8 * degrees + 3) / (8 * degrees + 1)
    return math.sqrt(degrees * math.expm1(normal**2 / degrees))
