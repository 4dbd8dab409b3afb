"""Observers watch a layer's input during calibration, and say which range its 256 levels should cover."""

import math

import torch
from torch import Tensor

from frostfold.graph.levels import TOP, Levels, step_for

_ROWS_PER_CALL, _MOST_CALLS = 32, 16
_EXTREMES = 2048


class MinMax:
    """Covers all that it saw. It also keeps each channel's range and mean, and some rows to try schemes on."""

    def __init__(self) -> None:
        self.count = 0
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)
        self._sum = torch.zeros((), dtype=torch.float64)
        self._samples: list[Tensor] = []

    def record(self, rows: Tensor) -> None:
        """`rows` has one column for each channel."""
        self.count += len(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        self._sum = self._sum + rows.sum(0)
        if len(self._samples) < _MOST_CALLS:
            self._samples.append(rows[:: math.ceil(len(rows) / _ROWS_PER_CALL)].clone())

    @property
    def mean(self) -> Tensor:
        return (self._sum / self.count).float()

    @property
    def sample(self) -> Tensor:
        return torch.cat(self._samples)

    @property
    def is_usable(self) -> bool:
        """Whether it saw any values, and only finite ones."""
        return bool((self.high - self.low).isfinite().all() and self.mean.isfinite().all())

    def levels(self) -> Levels:
        low, high = min(float(self.low.min()), 0.0), max(float(self.high.max()), 0.0)
        zero = min(max(round(TOP * low / (low - high)), 1), TOP - 1) if low else 0
        step = step_for(low, high, zero)
        return Levels(zero, step, step)


class Clipping(MinMax):
    """Gives up the rarest extremes for finer steps, as far as that lowers the squared error."""

    def __init__(self) -> None:
        super().__init__()
        self._extremes = torch.zeros(0)
        self._nonzero = 0

    def record(self, rows: Tensor) -> None:
        super().record(rows)
        self._nonzero += int(rows.count_nonzero())
        values = torch.cat([self._extremes, rows.flatten()])
        self._extremes = values[values.abs().topk(min(_EXTREMES, len(values)), sorted=False).indices]

    def levels(self) -> Levels:
        whole = super().levels()
        zero, smallest_known = whole.zero, float(self._extremes.abs().min())

        def squared_error(step: float) -> float:
            clipped = self._extremes - self._extremes.clamp(-zero * step, (TOP - zero) * step)
            return float(clipped.square().sum()) + self._nonzero * step**2 / 12

        steps = (whole.step * percent / 100 for percent in range(20, 100, 2))
        # A limit below the extremes that were kept would clip values whose cost is unknown.
        known = (step for step in steps if step * min(zero or TOP, TOP - zero) >= smallest_known)
        return Levels(zero, min((whole.step, *known), key=squared_error), whole.step)


OBSERVERS = {"minmax": MinMax, "clipping": Clipping}
