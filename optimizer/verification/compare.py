"""How far one tensor is from another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

# Values this far above the median, such as a mask's -1e9, say nothing about the scale of the others.
_OUTLIER = 1e3
_MASKED = 1e8
_MOST_SAMPLED = 1 << 16
# Fewer numbers than this are often all near zero by chance. More count as such below this share of their typical size.
_FEW_NUMBERS, _NEAR_ZERO = 8, 0.1


def error(expected: Tensor, actual: Tensor) -> float:
    """The largest difference, each relative to the expected value plus the tensor's typical magnitude.

    Infinite if integers differ, or if NaNs or infinities are not in the same places.
    """
    expected, actual = as_real(expected), as_real(actual)
    if torch.equal(expected, actual):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    return float((gaps(expected, actual) / magnitudes(expected)).max())


def as_real(values: Tensor) -> Tensor:
    """A dense tensor on the CPU, in which a complex number is a pair of floats."""
    values = values.to_dense().cpu()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def widened(values: Tensor) -> Tensor:
    """In a dtype that can do arithmetic on them."""
    return values.float() if values.is_floating_point() and values.dtype != torch.float64 else values.double()


def gaps(expected: Tensor, actual: Tensor) -> Tensor:
    """The size of each difference: zero between two NaNs or equal infinities, infinite if only one entry is such."""
    one, other = widened(expected), widened(actual)
    sizes = (one - other).abs_()
    if not expected.is_floating_point():
        return sizes.clamp_(min=1).mul_(expected != actual)  # float64 cannot tell all integers apart
    if math.isfinite(sizes.sum()):
        return sizes
    same = (one == other) | (one.isnan() & other.isnan())
    return sizes.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def magnitudes(expected: Tensor) -> Tensor:
    """What `error` is relative to: each entry's magnitude plus the tensor's typical one. Always finite and positive."""
    values = widened(expected)
    typical = max(_typical_magnitude(values), torch.finfo(values.dtype).tiny)
    return values.abs().nan_to_num_(0, 0).add_(typical).nan_to_num_()


def sample_of(values: Tensor) -> Tensor:
    """Entries from all over the tensor. The step is odd, so that it does not keep to a few columns."""
    step = max(values.numel() // _MOST_SAMPLED, 1) | 1
    return values.flatten()[::step]


@dataclass(frozen=True)
class Deviation:
    """The root mean square of a difference, and of the `count` expected numbers. For integers, a share of one."""

    distance: float
    size: float = 1.0
    count: int = 1

    def relative(self, least_size: float = 0.0) -> float:
        size = max(self.size, least_size)
        if not self.distance:
            return 0.0
        return self.distance / size if size and math.isfinite(self.distance) else math.inf


def relative_error(expected: Tensor, actual: Tensor) -> float:
    """The length of the difference over the length of `expected`. For integers, the share that differ."""
    return deviation(expected, actual).relative()


def deviation(expected: Tensor, actual: Tensor) -> Deviation:
    """Its distance is infinite if NaNs or infinities are not in the same places."""
    if expected.shape != actual.shape:
        return Deviation(math.inf)
    if not (expected.is_floating_point() or expected.is_complex()):
        return Deviation(float((expected != actual).sum()) / max(expected.numel(), 1))
    wide = torch.promote_types(expected.dtype, torch.float32) if expected.dtype.itemsize > 1 else torch.float32
    expected, actual = expected.to(wide), actual.to(wide)
    size = length(expected)
    if not size < _MASKED:
        finite = expected.isfinite()
        if not torch.allclose(expected[~finite], actual[~finite], equal_nan=True):
            return Deviation(math.inf)
        # A mask's fill value would hide every other error in the tensor.
        counted = finite & ~((expected == actual) & (expected.abs() >= _MASKED))
        expected, actual = expected[counted], actual[counted]
        size = length(expected)
    distance, root = length(expected - actual), math.sqrt(max(expected.numel(), 1))
    return Deviation(math.inf if math.isnan(distance) else distance / root, size / root, expected.numel())


def relative_errors(deviations: Sequence[Deviation]) -> list[float]:
    """Of one output on several inputs. Where it comes near zero, it is measured against its typical size."""
    typical = median([each.size for each in deviations if each.size] or [0.0])
    return [each.relative(typical if each.count < _FEW_NUMBERS else typical * _NEAR_ZERO) for each in deviations]


def length(values: Tensor) -> float:
    """The L2 norm, summed in float64 so that it neither overflows nor underflows."""
    return float(torch.linalg.vector_norm(values, dtype=torch.complex128 if values.is_complex() else torch.float64))


def _typical_magnitude(values: Tensor) -> float:
    """The root mean square of the finite values that are neither zero nor outliers."""
    sizes = sample_of(values).abs().double()
    sizes = sizes[sizes.isfinite() & (sizes > 0) & (sizes < 1e30)]
    if not len(sizes):
        return 0.0
    # Masks can outnumber real values, but they repeat one value.
    return float(sizes[sizes <= _OUTLIER * sizes.unique().median()].square().mean().sqrt())
