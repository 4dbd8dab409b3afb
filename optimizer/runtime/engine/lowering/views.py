"""Ops that only show the same elements in another way. They need no kernel, unless a reshape has to copy."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from frostfold.runtime.engine.lowering.builder import MISFIT, Builder, lowers
from frostfold.runtime.engine.plan.sizes import Size, evaluate, greatest, is_static, least
from frostfold.runtime.engine.plan.views import View

_FAR_END = 2**62


@lowers("alias detach contiguous clone")
def same_values(b: Builder, x: View, *_: Any) -> View:
    """Nothing in a region is written twice, and a result that leaves it is laid out then."""
    return x


@lowers("dropout feature_dropout")
def dropout(b: Builder, x: View, probability: float, is_training: bool) -> View:
    b.require(not is_training, "it is random")
    return x


@lowers("_assert_tensor_metadata")
def assert_metadata(b: Builder, x: View, sizes: Any, strides: Any, dtype: Any, device: Any, layout: Any) -> None:
    """A region checks the dtypes of its inputs, so those of its own values are sure."""
    holds = sizes is None and strides is None and dtype in (None, x.dtype) and layout in (None, torch.strided)
    b.require(holds and (device is None or device.type == "cpu"), "it may not hold")


@lowers("view reshape _unsafe_view")
def reshape(b: Builder, x: View, sizes: Sequence[Size]) -> View:
    b.require(len(sizes) == len(b.sizes), MISFIT)
    b.require_sizes([own if size == -1 else size for size, own in zip(sizes, b.sizes, strict=True)], b.sizes)
    return b.reshape(x, b.sizes)


@lowers("view_as reshape_as")
def reshape_as(b: Builder, x: View, other: View) -> View:
    return b.reshape(x, other.sizes)


@lowers("flatten.using_ints")
def flatten(b: Builder, x: View, first: int, last: int) -> View:
    first, last = b.dimension(first, x.rank), b.dimension(last, x.rank)
    return b.reshape(x, (*x.sizes[:first], math.prod(x.sizes[first : last + 1]), *x.sizes[last + 1 :]))


@lowers("unflatten.int")
def unflatten(b: Builder, x: View, dim: int, sizes: Sequence[Size]) -> View:
    dim = b.dimension(dim, x.rank)
    return reshape(b, x, (*x.sizes[:dim], *sizes, *x.sizes[dim + 1 :]))


@lowers("unfold")
def unfold(b: Builder, x: View, dim: int, size: Size, step: Size) -> View:
    dim = b.dimension(dim, x.rank)
    b.require(is_static(size, step) and min(size, step) > 0, "its windows are dynamic or empty")
    b.require_at_most(size, x.sizes[dim])
    windows = x.narrow(dim, 0, (x.sizes[dim] - size) // step + 1, step)
    return windows.restrided((*windows.sizes, size), (*windows.strides, x.strides[dim]))


@lowers("unsqueeze")
def unsqueeze(b: Builder, x: View, dim: int) -> View:
    return x.insert(b.dimension(dim, x.rank + 1))


@lowers("squeeze squeeze.dim squeeze.dims")
def squeeze(b: Builder, x: View, dims: int | Sequence[int] | None = None) -> View:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in sorted({b.dimension(dim, x.rank) for dim in listed}, reverse=True):
        if x.sizes[dim] == 1:
            x = x.select(dim, 0)
        else:
            b.require_at_most(2, x.sizes[dim])
    return x


@lowers("permute")
def permute(b: Builder, x: View, order: Sequence[int]) -> View:
    dims = [b.dimension(dim, x.rank) for dim in order]
    b.require(sorted(dims) == list(range(x.rank)), "it is no permutation")
    return x.permute(dims)


@lowers("transpose.int swapaxes t mT")
def transpose(b: Builder, x: View, one: int = -1, other: int = -2) -> View:
    order = list(range(x.rank))
    one, other = b.dimension(one, x.rank), b.dimension(other, x.rank)
    order[one], order[other] = other, one
    return x.permute(order)


@lowers("numpy_T")
def reverse_dimensions(b: Builder, x: View) -> View:
    return x.permute(range(x.rank)[::-1])


@lowers("movedim.int")
def movedim(b: Builder, x: View, source: int, destination: int) -> View:
    return x.move(b.dimension(source, x.rank), b.dimension(destination, x.rank))


@lowers("expand")
def expand(b: Builder, x: View, sizes: Sequence[Size], *_: Any) -> View:
    b.require(len(sizes) >= x.rank, MISFIT)
    own = [1] * (len(sizes) - x.rank) + list(x.sizes)
    return b.broadcast(x, [kept if size == -1 else size for size, kept in zip(sizes, own, strict=True)])


@lowers("repeat_interleave.self_int")
def repeat_interleave(b: Builder, x: View, repeats: Size, dim: int | None, total: Size | None) -> View:
    b.require(dim is not None and total is None and is_static(repeats) and repeats > 0, "its form is unusual")
    dim = b.dimension(dim or 0, x.rank)
    return b.reshape(x.insert(dim + 1, repeats), (*x.sizes[:dim], x.sizes[dim] * repeats, *x.sizes[dim + 1 :]))


@lowers("expand_as")
def expand_as(b: Builder, x: View, other: View) -> View:
    return b.broadcast(x, other.sizes)


def _position(b: Builder, index: Size, size: Size) -> Size:
    """A negative index counts from the end. A dynamic one must keep the sign that it had at export."""
    if evaluate(index) < 0:
        b.require_at_most(index, -1)
        return index + size
    b.require_at_most(0, index)
    return index


@lowers("narrow")
def narrow(b: Builder, x: View, dim: int, start: Size, length: Size) -> View:
    dim = b.dimension(dim, x.rank)
    start = _position(b, start, x.sizes[dim])
    b.require_at_most(0, start)
    b.require_at_most(start + length, x.sizes[dim])
    return x.narrow(dim, start, length)


@lowers("select.int")
def select(b: Builder, x: View, dim: int, index: Size) -> View:
    return narrow(b, x, dim, index, 1).select(dim, 0)


@lowers("slice.Tensor")
def slice_(b: Builder, x: View, dim: int, start: Size | None, end: Size | None, step: Size) -> View:
    dim = b.dimension(dim, x.rank)
    size = x.sizes[dim]
    b.require(is_static(step) and step > 0, "its step is dynamic")
    first = _position(b, start or 0, size)
    first = greatest(first, 0) if is_static(first) else first
    b.require_at_most(0, first)
    is_open = end is None or end == size or (is_static(end) and end >= _FAR_END)
    stop = size if is_open else least(_position(b, end, size), size)
    return x.narrow(dim, first, (stop - first + step - 1) // step, step)


@lowers("split_with_sizes")
def split_with_sizes(b: Builder, x: View, sizes: Sequence[Size], dim: int) -> list[View]:
    b.require_equal(sum(sizes), x.sizes[b.dimension(dim, x.rank)])
    return [narrow(b, x, dim, start, size) for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)]


@lowers("split.Tensor")
def split(b: Builder, x: View, length: Size, dim: int) -> list[View]:
    size = x.sizes[b.dimension(dim, x.rank)]
    b.require(is_static(size, length) and length > 0, "the number of pieces is dynamic")
    return split_with_sizes(b, x, [min(length, size - start) for start in range(0, size, length)], dim)


@lowers("chunk")
def chunk(b: Builder, x: View, count: int, dim: int) -> list[View]:
    return split(b, x, (x.sizes[b.dimension(dim, x.rank)] + count - 1) // count, dim)


@lowers("unbind.int")
def unbind(b: Builder, x: View, dim: int) -> list[View]:
    return [piece.select(dim, 0) for piece in split(b, x, 1, dim)]
