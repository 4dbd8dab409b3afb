"""Weights as constants of the engine: copied, narrowed to 16 bits where that loses nothing, or packed into panels."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import fake
from frostfold.graph.quantized import hadamard, rotated
from frostfold.graph.tensors import materialized_strides
from frostfold.runtime.engine.kernels.tile import Tile, most_vectors, steps_per_load
from frostfold.runtime.engine.lowering.builder import Builder, Shared
from frostfold.runtime.engine.native.machine import Machine
from frostfold.runtime.engine.plan.sizes import is_static
from frostfold.runtime.engine.plan.views import Constant, View, Weight, dense

# By the most vectors that a tile has room for: how much longer a product takes with that many, one fewer, and so on.
_NARROW_TILE_COST = {4: (1.0, 1.02, 1.08, 1.5), 2: (1.0, 1.5)}
_SAMPLED = 4096
_LARGEST_NORM = 1e9


def weight_view(shared: Shared, node: Node) -> View:
    if node not in shared.constants:
        like = fake(node)
        sizes, strides = tuple(like.shape), materialized_strides(like.shape, like.stride())
        buffer = Weight(
            like.dtype,
            math.prod(sizes),
            node,
            fill=lambda out, weight: out.as_strided(sizes, strides).copy_(weight),
            restore=lambda stored: stored.as_strided(sizes, strides),
        )
        shared.constants[node] = View(buffer, 0, sizes, tuple(strides), like.dtype)
    view: View = shared.constants[node]
    return view


def unrotated(b: Builder, whole: View, width: int) -> View:
    """A whole weight in fp32, with its Hadamard rotation undone. Only constants that derive from it may be read."""
    key = ("unrotated", whole, width)
    if key not in b.shared.constants:

        def transform(weight: Tensor) -> Tensor:
            result: Tensor = rotated(operator.call, weight.float(), weight.shape, hadamard(width), width)
            return result

        buffer = replace(whole.buffer, dtype=torch.float32, transform=transform)
        b.shared.constants[key] = replace(whole, buffer=buffer, dtype=torch.float32)
    view: View = b.shared.constants[key]
    return view


def is_moderate(weight: Tensor) -> bool:
    """With a value that is huge or not finite, some kernels would differ from torch's."""
    return not weight.is_floating_point() or float(torch.linalg.vector_norm(weight.float())) < _LARGEST_NORM


def is_weight(view: View) -> bool:
    return isinstance(view.buffer, Weight) and is_static(view.offset, *view.sizes, *view.strides)


def values_of(b: Builder, view: View) -> Tensor:
    """What a view of a weight shows now."""
    node = view.buffer.weight
    return _shown_by(view, weight_view(b.shared, node), b.shared.weights[node])


def _shown_by(view: View, whole: View, weight: Tensor) -> Tensor:
    """The part of a weight that the view shows. A negative stride reverses its dimension."""
    if view.buffer.transform:
        weight = view.buffer.transform(weight)
    if weight.stride() != whole.strides:
        weight = weight.new_empty_strided(whole.sizes, whole.strides).copy_(weight)
    reversed_dims = [dim for dim, stride in enumerate(view.strides) if stride < 0]
    start = view.offset + sum((view.sizes[dim] - 1) * view.strides[dim] for dim in reversed_dims)
    part = weight.as_strided(view.sizes, list(map(abs, view.strides)), weight.storage_offset() + start)
    return part.flip(reversed_dims) if reversed_dims else part


def derived(
    b: Builder,
    source: View,
    sizes: tuple[int, ...],
    dtype: torch.dtype,
    fill: Callable[[Tensor, Tensor], object],
    read_back: Callable[[Tensor], Tensor] | None,
) -> View:
    """A constant made from a view of a weight. `read_back` turns it into that view's values again."""
    whole = weight_view(b.shared, source.buffer.weight)

    def restore(stored: Tensor) -> Tensor:
        assert read_back is not None
        weight = stored.new_empty_strided(whole.sizes, whole.strides, dtype=whole.dtype)
        _shown_by(source, whole, weight).copy_(read_back(stored.view(sizes)).reshape(source.sizes))
        return weight

    is_whole = source.covers_its_buffer() and min(source.strides) >= 0 and not source.buffer.transform
    buffer = Constant(
        dtype,
        math.prod(sizes),
        source.buffer.weight,
        lambda out, weight: fill(out.view(sizes), _shown_by(source, whole, weight)),
        restore if read_back and is_whole else None,
    )
    return dense(buffer, sizes)


def rearranged(b: Builder, view: View, dtype: torch.dtype) -> View:
    """The view as a contiguous tensor, in a dtype that holds its values exactly."""
    if not is_weight(view):
        return b.copy(view, dtype)
    key = ("rearranged", view, dtype)
    if key not in b.shared.constants:
        b.shared.constants[key] = derived(b, view, view.sizes, dtype, Tensor.copy_, lambda stored: stored)
    result: View = b.shared.constants[key]
    return result


def row_sums(b: Builder, whole: View) -> View:
    """For each output channel of a weight of integers, in fp32."""
    key = ("row sums", whole)
    if key not in b.shared.constants:

        def fill(sums: Tensor, values: Tensor) -> None:
            sums.copy_(torch.cat([rows.flatten(1).sum(1, dtype=torch.int32) for rows in values.split(256)]))

        b.shared.constants[key] = derived(b, whole, whole.sizes[:1], torch.float32, fill, None)
    result: View = b.shared.constants[key]
    return result


def narrowest_dtype(b: Builder, view: View) -> torch.dtype:
    """Many fp32 checkpoints hold only values of bf16 or fp16."""
    if view.dtype != torch.float32 or b.shared.weights_may_change or view.buffer.transform:
        return view.dtype
    weight = b.shared.weights[view.buffer.weight]
    flat = weight.permute(weight_view(b.shared, view.buffer.weight).memory_order).reshape(-1)
    bits = flat.numpy().view(np.uint32)
    if np.bitwise_or.reduce(bits[:_SAMPLED]) & 0x1FFF:
        return torch.float32
    if not np.bitwise_or.reduce(bits) & 0xFFFF:
        return torch.bfloat16
    fits = b.machine.converts_fp16 and all(torch.equal(part.half().float(), part) for part in flat.split(1 << 18))
    return torch.float16 if fits else torch.float32


def panel_vectors(machine: Machine, columns: int) -> int:
    """The width of panel that wastes the least on padding."""
    needed, most = math.ceil(columns / machine.lanes), most_vectors(machine)
    costs = {most - fewer: cost for fewer, cost in enumerate(_NARROW_TILE_COST[most])}
    return min(costs, key=lambda vectors: math.ceil(needed / vectors) * vectors * costs[vectors])


def packed(b: Builder, weight: View, batch_rank: int = 0, dtype: torch.dtype | None = None) -> tuple[View, Tile]:
    """Panels for `Product` from a weight of [batch, column, taps and steps], and the tile that reads them."""
    key = ("packed", weight, batch_rank, dtype)
    if key not in b.shared.constants:
        *batch, columns = weight.sizes[: batch_rank + 1]
        steps = math.prod(weight.sizes[batch_rank + 1 :])
        dtype = dtype or narrowest_dtype(b, weight)
        if weight.sizes[-1] % steps_per_load(dtype):
            dtype = torch.float32
        vectors, together = panel_vectors(b.machine, columns), steps_per_load(dtype)
        width = vectors * b.machine.lanes
        sizes = (*batch, math.ceil(columns / width), steps // together, width * together)
        panels = derived(
            b,
            weight,
            sizes,
            dtype,
            lambda out, values: fill_panels(out, values.reshape(*batch, columns, steps)),
            partial(_read_panels, columns=columns),
        )
        b.shared.constants[key] = panels, Tile(vectors, dtype)
    result: tuple[View, Tile] = b.shared.constants[key]
    return result


def packed_factors(b: Builder, factors: View) -> View:
    """The scales or zeros of [column, group], as [panel, group, column]."""
    is_loadable = factors.dtype == torch.float16 and b.machine.converts_fp16
    return packed(b, factors, dtype=torch.float16 if is_loadable else torch.float32)[0]


def _by_column(panels: Tensor) -> Tensor:
    """A view of [batch, panel, column in the panel, load], in which one element holds the steps of a load."""
    return (panels.view(torch.int32) if steps_per_load(panels.dtype) > 1 else panels).mT


def fill_panels(panels: Tensor, matrix: Tensor) -> None:
    """From [batch, column, step]. The last panel is padded with zeros."""
    target = _by_column(panels)
    if target.dtype != panels.dtype:
        matrix = matrix.to(panels.dtype, memory_format=torch.contiguous_format, copy=True).view(target.dtype)
    width = target.shape[-2]
    whole, rest = divmod(matrix.shape[-2], width)
    target[..., :whole, :, :] = matrix[..., : whole * width, :].unflatten(-2, (whole, width))
    if rest:
        target[..., whole, :rest, :] = matrix[..., whole * width :, :]
        target[..., whole, rest:, :] = 0


def _read_panels(panels: Tensor, columns: int) -> Tensor:
    rows = _by_column(panels).flatten(-3, -2)[..., :columns, :]
    return rows.clone(memory_format=torch.contiguous_format).view(panels.dtype)
