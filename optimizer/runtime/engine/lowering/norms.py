"""Reductions, and the norms and softmaxes that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from frostfold.runtime.engine.kernels.reductions import Reduce
from frostfold.runtime.engine.lowering.builder import FLOATS, MISFIT, Builder, lowers
from frostfold.runtime.engine.lowering.elementwise import per_channel
from frostfold.runtime.engine.plan.expressions import Computed, Count, Expression, apply, with_views
from frostfold.runtime.engine.plan.sizes import Size, is_static
from frostfold.runtime.engine.plan.views import View

Passes = Sequence[tuple[str, Expression]]


def reduce(
    b: Builder, x: View, dims: Sequence[int], passes: Passes, result: Expression, dtype: torch.dtype, *, spans: bool
) -> View:
    """Reduces `dims` of the space of `x`. The result `spans` that space, or else has a size of one in those."""
    reduced = {b.dimension(dim, x.rank) for dim in dims}
    b.require(reduced, "it has no dimension")
    kept = [dim for dim in x.memory_order if dim not in reduced]
    order = [*kept, *(dim for dim in x.memory_order if dim in reduced)]
    sizes = [size if spans or dim in kept else 1 for dim, size in enumerate(x.sizes)]
    output = b.temporary(sizes, dtype, x.memory_order)

    def in_space(view: View) -> View:
        return b.broadcast(view, x.sizes).permute(order)

    def in_output(view: View) -> View:
        return b.broadcast(view, sizes).permute(order if spans else kept)

    terms = tuple((name, with_views(term, in_space)) for name, term in passes)
    b.add(Reduce(in_output(output), with_views(result, in_output), terms, len(kept)))
    return output


def _count(x: View, dims: Sequence[int]) -> Size:
    return math.prod(x.sizes[dim] for dim in dims)


def divided(total: Expression, count: Size) -> Expression:
    return apply("div", total, Count(count))


def _plain_reduction(
    b: Builder, x: View, dims: Any, keepdim: bool, name: str, term: Expression, finish: Callable[[Size], Expression]
) -> View:
    b.require_floats(x)
    listed = sorted({b.dimension(dim, x.rank) for dim in dims or range(x.rank)}, reverse=True)
    result = reduce(b, x, listed, [(name, term)], finish(_count(x, listed)), b.dtype, spans=False)
    for dim in () if keepdim else listed:
        result = result.select(dim, 0)
    return result


@lowers("sum.dim_IntList")
def sum_(b: Builder, x: View, dims: Any, keepdim: bool, _: Any) -> View:
    return _plain_reduction(b, x, dims, keepdim, "sum", x, lambda _: Computed())


@lowers("mean.dim")
def mean(b: Builder, x: View, dims: Any, keepdim: bool, _: Any = None) -> View:
    return _plain_reduction(b, x, dims, keepdim, "sum", x, lambda count: divided(Computed(), count))


@lowers("amax")
def amax(b: Builder, x: View, dims: Any, keepdim: bool) -> View:
    return _plain_reduction(b, x, dims, keepdim, "max", x, lambda _: Computed())


@lowers("amin")
def amin(b: Builder, x: View, dims: Any, keepdim: bool) -> View:
    return _plain_reduction(b, x, dims, keepdim, "min", x, lambda _: Computed())


@lowers("linalg_vector_norm")
def vector_norm(b: Builder, x: View, order: Any, dims: Any, keepdim: bool, _: Any) -> View:
    b.require(order == 2, "it is not the L2 norm")
    b.require_at_most(2, _count(x, [b.dimension(dim, x.rank) for dim in dims or range(x.rank)]))  # else torch takes abs
    return _plain_reduction(b, x, dims, keepdim, "sum", apply("square", x), lambda _: apply("sqrt", Computed()))


def _softmax(b: Builder, x: View, dim: int, finish: Callable[[Expression], Expression]) -> View:
    b.require(x.dtype in FLOATS and b.dtype in (x.dtype, torch.float32), "it is not in fp32, bf16 or fp16")
    shifted = apply("sub", x, Computed(0))
    return reduce(b, x, [dim], [("max", x), ("sum", apply("exp", shifted))], finish(shifted), b.dtype, spans=True)


def _normalized(shifted: Expression) -> Expression:
    return apply("mul", apply("exp", shifted), apply("reciprocal", Computed(1)))


@lowers("softmax.int _softmax")
def softmax(b: Builder, x: View, dim: int, _: Any) -> View:
    return _softmax(b, x, dim, _normalized)


@lowers("_safe_softmax")
def safe_softmax(b: Builder, x: View, dim: int, _: Any) -> View:
    is_masked = apply("eq", Computed(0), -math.inf)
    return _softmax(b, x, dim, lambda shifted: apply("where", is_masked, 0, _normalized(shifted)))


@lowers("log_softmax.int _log_softmax")
def log_softmax(b: Builder, x: View, dim: int, _: Any) -> View:
    return _softmax(b, x, dim, lambda shifted: apply("sub", shifted, apply("log", Computed(1))))


def _affine(value: Expression, gain: Expression | None, shift: Expression | None) -> Expression:
    value = value if gain is None else apply("mul", value, gain)
    return value if shift is None else apply("add", value, shift)


def _first_along(x: View, dims: Sequence[int]) -> View:
    """Means are taken of the differences from this, so that the mean of equal values is exactly that value."""
    for dim in dims:
        x = x.narrow(dim, 0, 1)
    return x


def _last_dims(b: Builder, x: View, sizes: Sequence[Size]) -> list[int]:
    b.require(0 < len(sizes) <= x.rank, MISFIT)
    b.require_sizes(x.sizes[-len(sizes) :], sizes)
    return list(range(x.rank - len(sizes), x.rank))


@lowers("layer_norm")
def layer_norm(b: Builder, x: View, sizes: Any, gain: View | None, shift: View | None, epsilon: float, *_: Any) -> View:
    b.require_floats(x, gain, shift)
    dims = _last_dims(b, x, sizes)
    count, first = _count(x, dims), _first_along(x, dims)
    offset = apply("sub", x, first)
    centred = apply("sub", x, apply("add", first, divided(Computed(0), count)))
    scale = apply("rsqrt", apply("add", divided(Computed(1), count), epsilon))
    result = _affine(apply("mul", centred, scale), gain, shift)
    return reduce(b, x, dims, [("sum", offset), ("sum", apply("square", centred))], result, b.dtype, spans=True)


@lowers("native_layer_norm")
def native_layer_norm(b: Builder, *arguments: Any) -> list[View | None]:
    return [layer_norm(b, *arguments), None, None]


@lowers("rms_norm")
def rms_norm(b: Builder, x: View, sizes: Any, gain: View | None, epsilon: float | None) -> View:
    b.require_floats(x, gain)
    dims = _last_dims(b, x, sizes)
    mean_square = divided(Computed(), _count(x, dims))
    scale = apply("rsqrt", apply("add", mean_square, torch.finfo(torch.float32).eps if epsilon is None else epsilon))
    result = _affine(apply("mul", x, scale), gain, None)
    return reduce(b, x, dims, [("sum", apply("square", x))], result, b.dtype, spans=True)


@lowers("group_norm")
def group_norm(
    b: Builder, x: View, groups: int, gain: View | None, shift: View | None, epsilon: float, *_: Any
) -> View:
    """Each sum goes over space for each channel, and then over a group's channels. That suits either layout."""
    b.require_floats(x, gain, shift)
    b.require(x.rank > 2 and is_static(x.sizes[1]) and x.sizes[1] % groups == 0, "it has no space, or uneven groups")
    members, space = x.sizes[1] // groups, range(2, x.rank)
    count = members * _count(x, space)

    def for_each_channel(expression: Expression) -> View:
        result = b.temporary(_first_along(x, space).sizes, torch.float32)
        b.store(result.unflatten(1, groups, members), expression)
        return result

    def group_mean(term: Expression) -> Expression:
        sums = reduce(b, x, space, [("sum", term)], Computed(), torch.float32, spans=False)
        sums = sums.unflatten(1, groups, members)
        return reduce(b, sums, [2], [("sum", sums)], divided(Computed(), count), torch.float32, spans=False)

    first = for_each_channel(_first_along(x.unflatten(1, groups, members), range(2, x.rank + 1)))
    mean = apply("add", first.unflatten(1, groups, members), group_mean(apply("sub", x, first)))
    centred = apply("sub", x, for_each_channel(mean))
    scale = for_each_channel(apply("rsqrt", apply("add", group_mean(apply("square", centred)), epsilon)))
    gain, shift = (vector and per_channel(vector, x.rank) for vector in (gain, shift))
    return b.compute(_affine(apply("mul", centred, scale), gain, shift), x.sizes, b.dtype)


@lowers("native_group_norm")
def native_group_norm(b: Builder, x: View, gain: View | None, shift: View | None, *rest: Any) -> list[View | None]:
    *_, groups, epsilon = rest
    return [group_norm(b, x, groups, gain, shift, epsilon), None, None]


@lowers("instance_norm")
def instance_norm(b: Builder, x: View, gain: View | None, shift: View | None, *rest: Any) -> View:
    running_mean, _, uses_input, _, epsilon, _ = rest
    b.require(uses_input and running_mean is None and x.rank > 2, "it has running statistics")
    b.require_at_most(2, _count(x, range(2, x.rank)))
    return group_norm(b, x, x.sizes[1], gain, shift, epsilon)


@lowers("batch_norm")
def batch_norm(b: Builder, x: View, gain: Any, shift: Any, centre: Any, variance: Any, *rest: Any) -> View:
    is_training, _, epsilon, *_ = rest
    b.require(not is_training and centre and variance and x.rank > 1, "it is training")
    b.require_floats(x, gain, shift, centre, variance)
    channels = x.sizes[1:2]
    scale = b.compute(_affine(apply("rsqrt", apply("add", variance, epsilon)), gain, None), channels, torch.float32)
    offset = b.compute(_affine(apply("neg", centre), scale, shift), channels, torch.float32)
    return b.compute(_affine(x, per_channel(scale, x.rank), per_channel(offset, x.rank)), x.sizes, b.dtype)


@lowers("_native_batch_norm_legit_no_training")
def native_batch_norm(b: Builder, *arguments: Any) -> list[View | None]:
    return [batch_norm(b, *arguments[:5], False, *arguments[5:]), None, None]
