"""The cheap first test: a difference that is too small to matter needs no measurement of noise."""

import torch
from torch import Tensor

from frostfold.verification.compare import sample_of, widened

# In multiples of the dtype's epsilon: of an entry's own value, and of the spread of the entries that it lies among.
_OF_VALUE, _OF_SPREAD = 4, 256
_FEWEST_FOR_A_SPREAD = 8
# Up to this many columns, each may be a quantity of its own, such as a width beside a probability.
_MOST_UNRELATED = 64
# Without a spread of its own, a column among many is judged by the others, but by at most this many times its value.
_MOST_BORROWED = 256


def last_place(expected: Tensor) -> Tensor:
    """At least one unit in the last place of each entry. Some kernels flush float32's subnormals to zero."""
    values, limits = widened(expected), torch.finfo(expected.dtype)
    sizes = values.abs().nan_to_num_(0, 0).clamp_(min=limits.tiny)
    return sizes.mul_(limits.eps).clamp_(min=torch.finfo(values.dtype).tiny)


def negligible(expected: Tensor, gaps: Tensor) -> Tensor:
    """For each entry, the difference that passes unmeasured.

    It follows the spread of the entry's own row, column and channel, so that neither a large neighbour nor a large
    offset can hide a fault. Half precision gets none: there, a few units in the last place can be a fault.
    """
    if expected.dtype not in (torch.float32, torch.float64):
        return torch.zeros_like(gaps)
    spread = _spread(expected, gaps).nan_to_num_(0, 0)
    return last_place(expected).mul_(_OF_VALUE).add_(spread, alpha=_OF_SPREAD * torch.finfo(expected.dtype).eps)


def _spread(expected: Tensor, gaps: Tensor) -> Tensor:
    """The least mean deviation among the slices that each entry lies in."""
    values = expected.nan_to_num(0, 0, 0)
    long_axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    rows = values.numel() // values.shape[long_axes[-1]] if long_axes else 1
    if rows < _FEWEST_FOR_A_SPREAD and values.numel() <= rows * _MOST_UNRELATED:
        return values.abs() / _FEWEST_FOR_A_SPREAD

    # Only entries that differ count for the whole tensor's spread, which leaves out masks and the zeros of a ReLU.
    differing = sample_of(values)[sample_of(gaps) > 0]
    if not len(differing):
        return torch.zeros_like(values)
    spread = 2 * (differing - differing.median()).abs().median()
    for axis in long_axes:
        if values.numel() // values.shape[axis] >= _FEWEST_FOR_A_SPREAD:
            others = [other for other in range(values.dim()) if other != axis]
            centred = values - values.mean(others, keepdim=True)
            spread = spread.fmin(centred.abs_().mean(others, keepdim=True))
        else:
            spread = spread.minimum(values.abs() * _MOST_BORROWED)
    return spread
