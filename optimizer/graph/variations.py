"""Makes other values for an input, of the kind that its example and its use in the graph suggest."""

import math
from enum import Enum, auto

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.index_ranges import index_range

# An additive mask hides with this value or a lower one.
_HIDING = -1e4
_LARGEST_DRAWN = 2**53
# How far an integer is varied if nothing says how far it may go.
_GUESSED_RANGE = 16


class Variation(Enum):
    """A way to vary all inputs at once."""

    #: Floats keep their sign, ids span their table, and masks hide the left.
    WIDE = auto()
    #: Floats change sign, which takes the other branch of many a `cond`. Masks hide the right, and have holes.
    FLIPPED = auto()
    #: Masks hide a whole row. Floats that are all ones or all zeros are taken for masks.
    HIDDEN_ROW = auto()
    #: Integers that hold a single value, and index no known table, take others.
    GUESSED = auto()


class Variator:
    """Varies one tensor input. The sizes may differ from the example's, but the kind of input is read from it."""

    def __init__(self, node: Node, example: Tensor, random: torch.Generator) -> None:
        self._random = random
        self._is_real = example.is_floating_point() or example.is_complex()
        self._numbers = numbers = (example.abs() if example.is_complex() else example).double()
        finite = numbers[numbers.isfinite()]
        self._finite = finite if finite.numel() else numbers.new_zeros(1)
        self._low, self._high = float(self._finite.min()), float(self._finite.max())
        self._is_uniform = self._low == self._high
        self._is_surely_mask = example.dtype == torch.bool or "mask" in node.name
        self._table = None if self._is_real or example.dtype == torch.bool else _within(index_range(node), example)
        self._levels = self._mask_levels()

    def needs(self, variation: Variation) -> bool:
        """Whether the variation is worth a call for the sake of this input."""
        if not self._numbers.numel():
            return False
        if variation is Variation.HIDDEN_ROW:
            return self._levels is not None and self._numbers.numel() > 1
        if variation is Variation.GUESSED:
            is_understood = self._is_real or self._table is not None or self._is_surely_mask
            return self._is_uniform and not is_understood
        return True

    def vary(self, value: Tensor, variation: Variation) -> Tensor:
        """A tensor with the layout of `value`, which is the example at some sizes."""
        if not value.numel() or not self._numbers.numel():
            return value
        return torch.empty_like(value).copy_(self._values(value, variation))

    def _values(self, value: Tensor, variation: Variation) -> Tensor:
        if value.is_complex():
            noise = torch.randn(value.shape, generator=self._random, dtype=torch.complex128)
            return noise * (float(self._finite.mean()) or 1.0)
        if variation is Variation.GUESSED and self.needs(variation):
            return self._guesses(value)
        # Ones and zeros are also what people pass for any example, so as floats they are a mask only once.
        may_be_data = self._is_real and not self._is_surely_mask and self._numbers.unique().numel() == 1
        if self._levels is not None and (variation is Variation.HIDDEN_ROW or not may_be_data):
            shown, hidden = (torch.tensor(level, dtype=torch.float64) for level in self._levels)
            return torch.where(self._hidden(value, variation), hidden, shown)
        return self._floats(value, variation) if self._is_real else self._integers(value, variation)

    def _mask_levels(self) -> tuple[float, float] | None:
        """The values with which the input shows and hides, if it looks like a mask."""
        numbers = self._numbers
        if self._table is not None or not numbers.numel():
            return None
        is_zero = numbers == 0
        if self._is_real and is_zero.all() and self._is_surely_mask:
            return 0.0, _HIDING
        if (is_zero | (numbers == 1)).all():
            return (0.0, 1.0) if is_zero.all() else (1.0, 0.0)
        if self._is_real and is_zero.any() and (is_zero | (numbers <= _HIDING)).all():
            return 0.0, float(numbers.min())
        return None

    def _hidden(self, value: Tensor, variation: Variation) -> Tensor:
        """Where a mask hides. Except in a row that is hidden whole, each row shows something."""
        length = _row_length(value)
        rows, positions = value.numel() // length, torch.arange(length)
        if length == 1:
            hidden = torch.arange(rows)[:, None] % 2 == (1 if variation is Variation.FLIPPED else 0)
        elif variation is Variation.FLIPPED:
            holes = torch.rand(rows, length, generator=self._random) < 0.2
            hidden = (holes & (positions > 0)) | (positions >= length - max(length // 4, 1))
        else:
            hidden = positions < torch.randint(1, length // 2 + 1, (rows, 1), generator=self._random)
        if variation is Variation.HIDDEN_ROW:
            hidden[0] = True
            hidden[1:2] = False  # which is the row hidden whole, if the mask means the opposite
        return hidden.view(value.shape)

    def _floats(self, value: Tensor, variation: Variation) -> Tensor:
        spread = float(self._finite.std(correction=0)) if not self._is_uniform else abs(self._high) or 1.0
        noise = torch.randn(value.shape, generator=self._random, dtype=torch.float64) * spread + self._finite.mean()
        limit = torch.finfo(value.dtype).max
        noise = noise.clamp(-limit, limit)
        if variation is Variation.FLIPPED:
            return -noise
        return noise.abs() if self._low >= 0 else noise

    def _integers(self, value: Tensor, variation: Variation) -> Tensor:
        if max(self._high, -self._low) > _LARGEST_DRAWN:
            return value
        # One variation stays in the example's range, in case the program accepts less than its tables do.
        spans_table = variation is not Variation.FLIPPED or self._is_uniform
        values = (spans_table and self._table) or range(int(self._low), int(self._high) + 1)
        example = self._numbers
        for length, example_length in ((value.numel(), example.numel()), (_row_length(value), _row_length(example))):
            rows = example.reshape(-1, example_length)
            if example_length > 1 and rows.sort().values.diff().all():
                is_permutation = self._low == 0 and self._high == example_length - 1
                if is_permutation and len(values) <= example_length:
                    values = range(length)
                if self._table is None and not is_permutation and (rows.diff() > 0).all():
                    return self._ascending(value)
                if length <= len(values):
                    draws = [self._spanning(values, length) for _ in range(value.numel() // length)]
                    return torch.stack(draws).view(value.shape)
        return self._spanning(values, value.numel()).view(value.shape)

    def _spanning(self, values: range, count: int) -> Tensor:
        """One from each of `count` equal stretches, with both ends, shuffled. They differ if there are enough."""
        edges = (torch.arange(count + 1, dtype=torch.float64) * len(values) / count).floor()
        drawn = (edges[:-1] + torch.rand(count, generator=self._random, dtype=torch.float64) * edges.diff()).long()
        if count > 1:
            drawn[0], drawn[-1] = 0, len(values) - 1
        else:
            drawn = torch.where(drawn + values.start == self._low, len(values) - 1 - drawn, drawn)
        return drawn[torch.randperm(count, generator=self._random)] + values.start

    def _ascending(self, value: Tensor) -> Tensor:
        """Offsets or positions: the same steps in another order, between the same ends."""
        rows = value.long().reshape(-1, _row_length(value))
        steps = rows.diff()[:, torch.randperm(rows.shape[1] - 1, generator=self._random)]
        return torch.cat([rows[:, :1], steps], dim=1).cumsum(1).view(value.shape)

    def _guesses(self, value: Tensor) -> Tensor:
        """Values that are nearer to zero than the example's, or small ones if that leaves none."""
        usual = int(self._low)
        if abs(usual) > _LARGEST_DRAWN:
            return value
        if usual not in (0, 1):
            nearer = torch.randint(1, abs(usual), value.shape, generator=self._random) if abs(usual) > 1 else 0
            return torch.as_tensor(nearer) * int(math.copysign(1, usual))
        highest = 255 if value.dtype == torch.uint8 else _GUESSED_RANGE
        return torch.randint(2, highest + 1, value.shape, generator=self._random)


def _within(table: range | None, example: Tensor) -> range | None:
    """The part of a table that the example's dtype can reach."""
    return None if table is None else range(table.start, min(table.stop, torch.iinfo(example.dtype).max + 1))


def _row_length(value: Tensor) -> int:
    """The last size that is not one."""
    return next((size for size in reversed(value.shape) if size != 1), 1)
