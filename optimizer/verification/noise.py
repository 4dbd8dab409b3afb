"""The rounding noise of one tensor, as perturbed runs show it, and the differences that it explains."""

import math

import torch
from torch import Tensor

from frostfold.verification.allowance import last_place
from frostfold.verification.compare import gaps, length, sample_of, widened

#: Later runs move values this many times as far as rounding does, to find every entry that is near a tie or a kink.
SEARCH_GAIN = 3.0
# An entry may be off by this many standard deviations, or by this many times the furthest that it was seen to move.
_DEVIATIONS, _PEAKS = 6.0, 3.5
# All entries together may be off by this many times the noisiest run.
_TOGETHER = 1.5
# After a few runs, a smooth tensor has failed if this share of its entries is off by this many times the allowance.
_FEW_RUNS, _HOPELESS_SHARE, _HOPELESS = 4, 0.1, 5.0
# In multiples of the tensor's median magnitude.
_OUTSIZED = 4.0


class Noise:
    """Grows with each run that is added. A difference that it has once explained stays explained."""

    def __init__(self, expected: Tensor) -> None:
        self._expected = expected
        self._usual_runs = 0
        self._root_of_squares = torch.zeros_like(widened(expected))
        self._usual_lengths: list[float] = []
        self._lengths: list[float] = []
        #: For each entry, the largest difference that rounding explains.
        self.allowed = last_place(expected) if expected.is_floating_point() else self._root_of_squares.clone()

    def add(self, perturbed: Tensor, gain: float) -> None:
        if perturbed.shape != self._expected.shape:  # its size depends on a near tie, so no entry has a fixed place
            self.allowed.fill_(math.inf)
            return
        moved = gaps(self._expected, perturbed)
        if gain > 1 and self._expected.is_floating_point():
            self.allowed.masked_fill_(self._is_at_a_pole(moved), math.inf)
        moved /= gain
        self._lengths.append(length(moved))
        self.allowed = self.allowed.maximum(moved * _PEAKS)
        if gain == 1:
            self._usual_runs += 1
            self._root_of_squares.hypot_(moved.nan_to_num_(0, 0))
            self._usual_lengths.append(length(moved))
        pooled = _DEVIATIONS * self.deviations()
        if not self._expected.is_floating_point():
            pooled *= self.allowed > 0  # an integer must itself have been seen to move
        self.allowed = self.allowed.maximum(pooled)

    def deviations(self) -> Tensor:
        """Each entry's standard deviation.

        A few runs say little about one entry, so it is at least what its row, column and channel suggest together.
        """
        own = self._root_of_squares / math.sqrt(max(self._usual_runs, 1))
        largest = own.max()
        if not largest:
            return own
        variances = (own / largest).double().square_()
        pooled = overall = variances.mean()
        for axis in range(own.dim()):
            others = [other for other in range(own.dim()) if other != axis]
            pooled = pooled * ((variances.mean(others, keepdim=True) if others else variances) / overall)
        return own.maximum(pooled.sqrt().to(own.dtype) * largest)

    def excess(self, differences: Tensor, negligible: Tensor) -> float:
        """The size of all the differences together, as a share of what is allowed.

        A fault that is small beside each entry's noise still shows here, since it moves many entries.
        """
        usual = math.sqrt(sum(size**2 for size in self._usual_lengths) / max(self._usual_runs, 1))
        if not usual:
            return 0.0
        floor = last_place(self._expected).div_(4).maximum(negligible / 2)
        scores = (differences / self.deviations().maximum(floor)).clamp_(max=_DEVIATIONS)
        counted = max(int(((self._root_of_squares > 0) | (differences > 0)).sum()), 1)
        return length(scores) / math.sqrt(counted) / (_TOGETHER * max(self._lengths) / usual)

    def is_hopeless(self, differences: Tensor, allowed: Tensor) -> bool:
        """Whether more runs cannot explain the differences, provided that the tensor has no steps."""
        if len(self._lengths) < _FEW_RUNS or not max(self._lengths):
            return False
        return int((differences > _HOPELESS * allowed).sum()) > _HOPELESS_SHARE * differences.numel()

    def _is_at_a_pole(self, moved: Tensor) -> Tensor:
        """An entry that is outsized, and yet mostly noise, comes of dividing by nearly zero. It may be anything."""
        sizes = widened(self._expected).abs()
        return (moved > sizes / 2) & (sizes > _OUTSIZED * sample_of(sizes).nanmedian())
