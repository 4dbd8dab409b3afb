"""How far one tensor is from another."""

import math

import torch
from torch import Tensor

#: The largest error that rounding explains, by the coarsest float that a program computes in.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
# Values this far above the median, such as a mask's -1e9, say nothing about the scale of the others.
_OUTLIER = 1e3
_MASKED = 1e8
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


def relative_error(expected: Tensor, actual: Tensor) -> float:
    """The length of the difference over the length of `expected`. For integers, the share that differ.

    Infinite if NaNs or infinities are not in the same places.
    """
    if expected.shape != actual.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((expected != actual).sum()) / max(expected.numel(), 1)
    wide = torch.promote_types(expected.dtype, torch.float32) if expected.dtype.itemsize > 1 else torch.float32
    expected, actual = expected.to(wide), actual.to(wide)
    length = _length(expected)
    if not length < _MASKED:
        finite = expected.isfinite()
        if not torch.allclose(expected[~finite], actual[~finite], equal_nan=True):
            return math.inf
        # A mask's fill value would hide every other error in the tensor.
        counted = finite & ~((expected == actual) & (expected.abs() >= _MASKED))
        expected, actual = expected[counted], actual[counted]
        length = _length(expected)
    distance = _length(expected - actual)
    return distance and (distance / length if length and math.isfinite(distance) else math.inf)


def _length(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.complex128 if values.is_complex() else torch.float64))


def _typical_magnitude(values: Tensor) -> float:
    """The root mean square of the finite values that are neither zero nor outliers."""
    magnitudes = values[:: max(len(values) // _MOST_SAMPLED, 1) | 1].abs().double()
    magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0) & (magnitudes < 1e30)]
    if not len(magnitudes):
        return 0.0
    # Masks can outnumber real values, but they repeat one value.
    return float(magnitudes[magnitudes <= _OUTLIER * magnitudes.unique().median()].square().mean().sqrt())
