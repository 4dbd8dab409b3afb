"""Ops that copy elements to other places: joining, padding, rolling, looking up and writing."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from frostfold.graph.nodes import aten
from frostfold.runtime.engine.kernels.tile import steps_per_load
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import MISFIT, Builder, lowers
from frostfold.runtime.engine.lowering.views import expand, unsqueeze
from frostfold.runtime.engine.plan.expressions import Lookup
from frostfold.runtime.engine.plan.sizes import Size, evaluate, is_static
from frostfold.runtime.engine.plan.views import View

INDEX_DTYPES = (torch.int64, torch.int32)


@lowers("cat concat")
def cat(b: Builder, pieces: Sequence[View], dim: int) -> View:
    """A piece that nothing else reads is then written in place by its own kernel."""
    b.require_floats(*pieces)
    dim = b.dimension(dim, pieces[0].rank)
    b.require(all(piece.rank == pieces[0].rank for piece in pieces), MISFIT)
    sizes = list(pieces[0].sizes)
    sizes[dim] = sum(piece.sizes[dim] for piece in pieces)
    largest = max(pieces, key=lambda piece: evaluate(piece.count))
    joined, start = b.temporary(sizes, b.dtype, largest.memory_order), 0
    for piece in pieces:
        place = joined.narrow(dim, start, piece.sizes[dim])
        b.require_sizes(piece.sizes, place.sizes)
        b.store(place, piece)
        start += piece.sizes[dim]
    return joined


@lowers("stack")
def stack(b: Builder, pieces: Sequence[View], dim: int) -> View:
    return cat(b, [unsqueeze(b, piece, dim) for piece in pieces], dim)


@lowers("copy_")
def write(b: Builder, destination: View, source: View, *_: Any) -> View:
    """The region decides whether it may write there."""
    b.require(isinstance(source, View), "it copies a number")
    b.require_floats(destination, source)
    pairs = zip(destination.sizes, destination.strides, strict=True)
    b.require(all(size == 1 or stride != 0 for size, stride in pairs), "it writes an element twice")
    return b.store(destination, source)


@lowers("roll")
def roll(b: Builder, x: View, shifts: Sequence[Size], dims: Sequence[int]) -> View:
    b.require_floats(x)
    dims = [b.dimension(dim, x.rank) for dim in dims]
    b.require(len(set(dims)) == len(dims) == len(shifts), "it rolls a flattened tensor, or one dimension twice")
    b.require(is_static(*shifts, *(x.sizes[dim] for dim in dims)), "the rolled size is dynamic")
    moves = []
    for dim, shift in zip(dims, shifts, strict=True):
        size = x.sizes[dim]
        if wrapped := shift % size:
            moves.append([(dim, 0, wrapped, size - wrapped), (dim, size - wrapped, 0, wrapped)])
    rolled = b.temporary(x.sizes, x.dtype, x.memory_order)
    for block in product(*moves):
        source, target = x, rolled
        for dim, start, destination, length in block:
            source, target = source.narrow(dim, start, length), target.narrow(dim, destination, length)
        b.store(target, source)
    return rolled


@lowers("repeat")
def repeat(b: Builder, x: View, counts: Sequence[Size]) -> View:
    b.require_floats(x)
    x = expand(b, x, [1] * (len(counts) - x.rank) + list(x.sizes))
    sizes = [count * size for count, size in zip(counts, x.sizes, strict=True)]
    for dim in reversed(range(x.rank)):
        x = x.insert(dim, counts[dim])
    return b.reshape(b.copy(x), sizes)


@lowers("pixel_shuffle")
def pixel_shuffle(b: Builder, x: View, factor: int) -> View:
    b.require_floats(x)
    b.require(x.rank == 4, "it is not a batch of images")
    batch, channels, height, width = x.sizes
    blocks = b.reshape(x, (batch, channels // factor**2, factor, factor, height, width))
    result = b.temporary((batch, channels // factor**2, height * factor, width * factor), x.dtype, x.memory_order)
    b.store(result.unflatten(3, width, factor).unflatten(2, height, factor), blocks.permute([0, 1, 4, 2, 5, 3]))
    return result


def take(x: View, dim: int, index: View) -> Lookup:
    """x at the positions that a one-dimensional index lists along `dim`."""
    first = x.select(dim, 0).insert(dim, index.sizes[0])
    for other in range(x.rank - 1):
        index = index.insert(0 if other < dim else -1)
    return Lookup(first, index.expand(first.sizes), x.sizes[dim], x.strides[dim])


@lowers("constant_pad_nd")
def pad_with_constant(b: Builder, x: View, amounts: Sequence[Size], value: float | None) -> View:
    return pad(b, x, amounts, "constant", value)


@lowers("pad")
def pad(b: Builder, x: View, amounts: Sequence[Size], mode: str, value: float | None) -> View:
    b.require_floats(x)
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    b.require(len(margins) <= x.rank and isinstance(value, int | float | None), MISFIT)
    margins = [(0, 0)] * (x.rank - len(margins)) + margins
    # A conv reads channels-last, and would otherwise copy the result again.
    feeds_convs = x.rank == 4 and all(user.target is aten.conv2d.default for user in b.node.users)
    order = [0, 2, 3, 1] if feeds_convs else x.memory_order
    if mode == "constant":
        return b.pad(x, margins, 0.0 if value is None else value, x.dtype, order)
    for dim, margin in enumerate(margins):
        if margin != (0, 0):
            size = x.sizes[dim]
            b.require(is_static(size, *margin) and min(margin) >= 0 and max(margin) < size, "its margins are odd")
            places = torch.arange(-margin[0], size + margin[1], device="cpu")
            sources = {
                "reflect": size - 1 - (size - 1 - places.abs()).abs(),
                "replicate": places.clamp(0, size - 1),
                "circular": places % size,
            }
            lookup = take(x, dim, b.table(sources[mode]))
            x = b.store(b.temporary(lookup.first_row.sizes, x.dtype, order), lookup)
    return x


@lowers("index_select")
def index_select(b: Builder, x: View, dim: int, index: View) -> View:
    b.require_floats(x)
    b.require(index.rank == 1 and index.dtype in INDEX_DTYPES, "its index is not a list of integers")
    lookup = take(x, b.dimension(dim, x.rank), index)
    return b.store(b.temporary(lookup.first_row.sizes, x.dtype, x.memory_order), lookup)


@lowers("embedding")
def embedding(b: Builder, table: View, ids: View, *_: Any) -> View:
    b.require_floats(table)
    b.require(table.rank == 2 and ids.dtype in INDEX_DTYPES, "its ids are not integers")
    result = b.temporary((*ids.sizes, table.sizes[1]), table.dtype)
    if weights.is_weight(table):
        if any(user.target is aten.linear.default for user in table.buffer.weight.users):
            return _look_up_in_panels(b, table, ids, result)
        table = weights.rearranged(b, table, weights.narrowest_dtype(b, table))
    return b.store(result, Lookup(table.select(0, 0), ids.insert(-1), table.sizes[0], table.strides[0]))


def _look_up_in_panels(b: Builder, table: View, ids: View, result: View) -> View:
    """A table that is tied to a linear layer is held once, as that layer's panels."""
    panels, _ = weights.packed(b, table)
    together = steps_per_load(panels.dtype)
    width = panels.sizes[2] // together
    first_row = panels.select(0, 0).narrow(1, 0, together)
    lookup = Lookup(first_row, ids.insert(-1).insert(-1), table.sizes[0], together, width, panels.strides[0])
    b.store(result.unflatten(-1, panels.sizes[1], together), lookup)
    return result
