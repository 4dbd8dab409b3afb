"""Buffers, and strided views of them. A kernel touches memory only through the views that it holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.runtime.engine.plan.sizes import Size, evaluate, least

Sizes = tuple[Size, ...]


@dataclass(eq=False)
class Buffer:
    """Memory for `count` elements. Each element is written once at most, and never after it has been read."""

    dtype: torch.dtype
    count: Size


@dataclass(eq=False)
class Temporary(Buffer):
    """Lives in the arena, from the first kernel that writes it to the last that reads it."""


@dataclass(eq=False)
class External(Buffer):
    """A tensor that the region is given, or one that it returns."""

    node: Node


@dataclass(eq=False)
class Constant(Buffer):
    """Is filled once, from a weight or from nothing. If it loses nothing of the weight, it can `restore` it."""

    weight: Node | None
    #: Takes the flat memory to fill, and the weight.
    fill: Callable[[Tensor, Any], object]
    restore: Callable[[Tensor], Tensor] | None = None


@dataclass(eq=False)
class Weight(Constant):
    """A weight in its own layout. Kernels that want another derive a constant of their own from it."""

    #: If this is a function of the stored weight, and not the weight itself: that function.
    transform: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class View:
    """Like a tensor: strides and offset count elements. While a kernel is emitted, `buffer` is a `Pointer`."""

    buffer: Any
    offset: Size
    sizes: Sizes
    strides: Sizes
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def count(self) -> Size:
        return math.prod(self.sizes)

    @property
    def last_offset(self) -> Size:
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def bytes_reached(self) -> Size:
        """About: an element that is repeated, or lies in several windows, counts once."""
        distinct = math.prod(size for size, stride in zip(self.sizes, self.strides, strict=True) if stride != 0)
        return least(distinct, self.last_offset - self.offset + 1) * self.dtype.itemsize

    @property
    def has_dense_rows(self) -> bool:
        return self.sizes[-1] == 1 or bool(self.strides[-1] == 1)

    @property
    def memory_order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=lambda dim: (self.sizes[dim] != 1, -evaluate(self.strides[dim])))

    def covers_its_buffer(self) -> bool:
        """Whether it reaches each element exactly once."""
        return self.offset == 0 and self.count == self.buffer.count and self.permute(self.memory_order).is_contiguous()

    def is_contiguous(self) -> bool:
        expected = dense_strides(self.sizes)
        return all(size == 1 or a == b for size, a, b in zip(self.sizes, self.strides, expected, strict=True))

    def at(self, *index: Any) -> Any:
        """While a kernel is emitted: a pointer to the element. Dimensions past the index are at zero."""
        moving = (
            (position, stride)
            for position, stride in zip(index, self.strides, strict=False)
            if not (isinstance(stride, int) and stride == 0)
        )
        return self.buffer + sum(position * stride for position, stride in moving)

    def restrided(self, sizes: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> View:
        return View(self.buffer, self.offset + shift, tuple(sizes), tuple(strides), self.dtype)

    def permute(self, order: Sequence[int]) -> View:
        return self.restrided([self.sizes[dim] for dim in order], [self.strides[dim] for dim in order])

    def move(self, source: int, destination: int) -> View:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def narrow(self, dim: int, start: Size, length: Size, step: int = 1) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = length, strides[dim] * step
        return self.restrided(sizes, strides, start * self.strides[dim])

    def select(self, dim: int, index: Size) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        del sizes[dim], strides[dim]
        return self.restrided(sizes, strides, index * self.strides[dim])

    def insert(self, dim: int, size: Size = 1, stride: Size = 0) -> View:
        """With a new dimension at this place. At a stride of zero, it repeats the values."""
        dim %= self.rank + 1
        return self.restrided(
            (*self.sizes[:dim], size, *self.sizes[dim:]), (*self.strides[:dim], stride, *self.strides[dim:])
        )

    def unflatten(self, dim: int, outer: Size, inner: Size) -> View:
        dim %= self.rank
        return self.narrow(dim, 0, inner).insert(dim, outer, inner * self.strides[dim])

    def expand(self, sizes: Sequence[Size]) -> View:
        """The caller has made sure that the sizes broadcast."""
        added = len(sizes) - self.rank
        kept = (0 if size == 1 else stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return self.restrided(sizes, (*[0] * added, *kept))

    def reshape(self, sizes: Sequence[Size]) -> View | None:
        """None if that takes a copy. The caller has made sure that the counts agree."""
        if self.is_contiguous():
            return self.restrided(sizes, dense_strides(sizes))
        strides, dim = [0] * len(sizes), len(sizes)
        for run_size, run_stride in reversed(self._runs()):
            covered: Size = 1
            while covered != run_size:
                if dim == 0:
                    return None
                dim -= 1
                strides[dim], covered = covered * run_stride, covered * sizes[dim]
        return self.restrided(sizes, strides) if all(size == 1 for size in sizes[:dim]) else None

    def _runs(self) -> list[tuple[Size, Size]]:
        """The size and stride of each stretch of dimensions that could be one."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs


def dense_strides(sizes: Sequence[Size], order: Sequence[int] | None = None) -> Sizes:
    """`order` lists the dimensions from the outermost in memory to the innermost."""
    strides, step = [0] * len(sizes), 1
    for dim in reversed(range(len(sizes)) if order is None else order):
        strides[dim], step = step, step * sizes[dim]
    return tuple(strides)


def dense(buffer: Buffer, sizes: Sequence[Size], order: Sequence[int] | None = None) -> View:
    return View(buffer, 0, tuple(sizes), dense_strides(sizes, order), buffer.dtype)


def merging(views: Sequence[View], start: int, stop: int) -> tuple[Callable[[View], View], int]:
    """What turns the dimensions from `start` to `stop` into as few as all these views allow, and how many that is."""
    groups: list[list[int]] = []
    for dim in (dim for dim in range(start, stop) if views[0].sizes[dim] != 1):
        if groups and all(view.strides[groups[-1][-1]] == view.sizes[dim] * view.strides[dim] for view in views):
            groups[-1].append(dim)
        else:
            groups.append([dim])

    def merged(view: View) -> View:
        sizes = [math.prod(view.sizes[dim] for dim in group) for group in groups] or [1]
        strides = [view.strides[group[-1]] for group in groups] or [0]
        return view.restrided(
            (*view.sizes[:start], *sizes, *view.sizes[stop:]), (*view.strides[:start], *strides, *view.strides[stop:])
        )

    return merged, max(len(groups), 1)
