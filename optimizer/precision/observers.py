"""Observers watch a layer's input during calibration."""

import math

import torch
from torch import Tensor

from frostfold.graph.scratch import Scratch

_ROWS_PER_CALL, _MOST_ROWS = 256, 4096
_SHARE_CLIPPED = 0.005


class MinMax:
    """Keeps each channel's range and mean, and a sample of the rows."""

    def __init__(self, scratch: Scratch) -> None:
        self.calls = self.count = 0
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)
        self._sum = torch.zeros((), dtype=torch.float64)
        self._scratch = scratch
        self._samples: list[Tensor] = []

    def record(self, rows: Tensor) -> None:
        """`rows` has one column for each channel."""
        self.calls += 1
        self.count += len(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        self._sum = self._sum + rows.sum(0)
        if sum(map(len, self._samples)) < _MOST_ROWS:
            self._samples.append(self._scratch.hold(some_rows(rows, _ROWS_PER_CALL).bfloat16()))

    @property
    def mean(self) -> Tensor:
        return (self._sum / self.count).float()

    @property
    def sample(self) -> Tensor:
        return torch.cat(self._samples).float()

    @property
    def is_usable(self) -> bool:
        """Whether it saw any values, and only finite ones."""
        return bool((self.high - self.low).isfinite().all() and self.mean.isfinite().all())

    def reach(self, centre: Tensor) -> Tensor:
        """How far from `centre` each channel goes."""
        return torch.maximum(self.high - centre, centre - self.low)


class Clipping(MinMax):
    """Leaves the rarest extremes out of a channel's reach."""

    def reach(self, centre: Tensor) -> Tensor:
        distances = (self.sample - centre).abs()
        return distances.topk(math.ceil(len(distances) * _SHARE_CLIPPED) + (len(distances) > 1), 0).values[-1]


def some_rows(rows: Tensor, count: int) -> Tensor:
    """The same ones on every run. A fixed stride could fall on the same token of each sequence."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    return rows[order[:count]]


OBSERVERS = {"minmax": MinMax, "clipping": Clipping}
