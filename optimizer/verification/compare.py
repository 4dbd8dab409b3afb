"""How far one tensor is from another."""

import math

import torch
from torch import Tensor

#: The largest error that rounding explains, by the coarsest float that a program computes in.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
# Values this far above the median, such as a mask's -1e9, say nothing about the scale of the others.
_OUTLIER = 1e3
_MOST_SAMPLED = 1 << 16


def error(expected: Tensor, actual: Tensor) -> float:
    """The largest difference, each relative to the expected value plus the tensor's typical magnitude.

    Infinite if integers differ, or if NaNs or infinities are not in the same places.
    """
    if expected.is_complex():
        return error(torch.view_as_real(expected.resolve_conj()), torch.view_as_real(actual.resolve_conj()))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(expected, actual) else math.inf
    wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
    expected, actual = expected.to(wide).flatten(), actual.to(wide).flatten()
    if torch.equal(expected, actual):
        return 0.0
    ratios = (expected - actual).abs_().div_(expected.abs().add_(_typical_magnitude(expected)))
    if math.isfinite(worst := float(ratios.max())):
        return worst
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return float(ratios.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0).max())


def _typical_magnitude(values: Tensor) -> float:
    """The root mean square of the finite values that are neither zero nor outliers."""
    magnitudes = values[:: max(len(values) // _MOST_SAMPLED, 1) | 1].abs().double()
    magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0) & (magnitudes < 1e30)]
    if not len(magnitudes):
        return 0.0
    # Masks can outnumber real values, but they repeat one value.
    return float(magnitudes[magnitudes <= _OUTLIER * magnitudes.unique().median()].square().mean().sqrt())
