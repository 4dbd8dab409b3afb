"""softmax(q k^T * scale + mask) v becomes `scaled_dot_product_attention`.

The fused op differs from the formula in three ways, and the rule makes up for each. It only adds its mask,
so a NaN that a fill would overwrite gets out. It gives zeros to a query whose scores are all -inf. And without a mask,
on a CPU, it takes a short row of NaN scores for such a query.
"""

import math
from functools import reduce

import torch
from torch.fx import Node

from frostfold.analysis.dtypes import Certainty
from frostfold.graph.nodes import aten, dtype, is_static, rank, shape
from frostfold.report.advice import NO_GAIN, NO_OTHER_USE
from frostfold.rewriting import build
from frostfold.rewriting.matchers.attention import PRODUCTS, Attention, Fill, read_attention
from frostfold.rewriting.matchers.masks import triangle
from frostfold.rewriting.matchers.nans import is_finite_with
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule

#: At or below this, a score's weight is zero beside that of any real score.
HIDDEN = -1e9
# At or below this, adding a score changes nothing, so adding the value is the same as filling with it.
_ABSORBING = -1e30
# CUDA's kernel multiplies the mask by log2(e), and a value below this would overflow to -inf.
_LOWEST_FINITE_MASK = -1e38
_SWAMPS_HALF_PRECISION = -16.0
# With fewer keys and no mask, the fused op on a CPU gives zeros for a row of NaN scores.
_KEYS_THAT_SHOW_A_NAN = 32


@rule("recognize-attention", PRODUCTS, exact=False)
def recognize_attention(g: Rewriter, node: Node) -> Replacement:
    attention = read_attention(g, node)
    if attention is None:
        return None
    if attention.shares_weights:
        raise Refusal("the attention weights are also used elsewhere", NO_OTHER_USE)
    if shape(attention.values)[-1] != shape(attention.queries)[-1]:
        raise Refusal("torch has no fused kernel for values of another width than the keys", NO_GAIN)
    mask = _additive_mask(g, attention)
    if mask is not None:
        _check_mask(g, attention, mask)
    return _build(g, node, attention, mask)


def _check_mask(g: Rewriter, attention: Attention, mask: Node) -> None:
    to = dtype(attention.queries)
    for fill in _fills(attention):
        if fill.value <= _ABSORBING:
            continue
        is_hidden = fill.value <= max(HIDDEN, torch.finfo(to).min)
        if not (is_hidden and len(attention.masks) == 1 and _has_live_rows(g, mask, -1)):
            raise Refusal(
                f"filling scores with {fill.value:g} differs from adding it, where a whole row is masked",
                "Fill masked scores with -inf.",
            )
    if to.itemsize < 4 and not _has_live_rows(g, mask, _SWAMPS_HALF_PRECISION):
        raise Refusal(
            "in half precision a mask over a whole row swamps its scores, and in the fused op it would not",
            "Call scaled_dot_product_attention in the model.",
        )
    if shape(mask)[-1:] != shape(attention.keys)[-2:-1]:
        raise Refusal(
            "the mask is the same for every key, and the fused op on a GPU raises on such a mask",
            "Give the mask one entry for each key.",
        )


def _build(g: Rewriter, node: Node, attention: Attention, mask: Node | None) -> Node:
    def with_heads(value: Node) -> Node:
        sizes = (1,) * (rank(node) - rank(value)) + shape(value)
        return build.reshape(g, value, sizes if rank(node) == 4 else (sizes[0], 1, *sizes[1:]))

    def fused(*operands: Node) -> Node:
        result = g.call(aten.scaled_dot_product_attention.default, *map(with_heads, operands), scale=attention.scale)
        return build.reshape(g, result, shape(node))

    queries, keys, values = attention.queries, attention.keys, attention.values
    if mask is None:
        return restore_nans(g, fused(queries, keys, values), queries, keys, values, is_causal=False)
    queries, full_mask = _without_hidden_queries(g, attention, mask), mask
    if _hides_anything(g, attention) and not is_finite_with(g, keys, values):
        # The NaNs move from the keys into the mask, where the fills overwrite them as they did the scores.
        nans = g.call(aten.sum.dim_IntList, g.call(aten.mul.Tensor, keys, 0), [-1], True)
        full_mask = _additive_mask(g, attention, start=build.transpose(g, nans)) or mask
        keys = g.call(aten.nan_to_num.default, keys, 0.0, 0.0, 0.0)
    elif queries not in g.sure_dtypes and _fills(attention) == attention.masks:
        # A fill leaves the scores in whichever dtype the caller's inputs have given them.
        full_mask = g.call(aten.type_as.default, mask, queries)
    if _may_overflow(g, attention, mask):
        full_mask = _with_low_values_halved(g, full_mask)
    result = fused(queries, keys, values, full_mask)
    if attention.zeroes_dead_rows or _has_live_rows(g, mask, -math.inf):
        return result
    # The softmax of the mask is NaN in just the rows that are all -inf.
    dead_rows = g.call(aten.sum.dim_IntList, g.call(aten.softmax.int, mask, -1), [-1], True)
    if result not in g.sure_dtypes:
        dead_rows = g.call(aten.type_as.default, dead_rows, result)
    return _add_nans(g, result, dead_rows)


def _fills(attention: Attention) -> list[Fill]:
    return [mask for mask in attention.masks if isinstance(mask, Fill)]


def _additive_mask(g: Rewriter, attention: Attention, start: Node | None = None) -> Node | None:
    """What the masks make of scores that are `start`. None stands for zeros."""
    like, total = attention.queries, start
    is_alone = len(attention.masks) == 1  # beside another mask, a value must keep its rank among those of that mask
    for mask in attention.masks:
        if not isinstance(mask, Fill):
            addend = _with_raised_floor(g, mask) if is_alone else mask
            total = build.add(g, total, _as_addend(g, addend, like))
            continue
        hidden = build.full(g, [], _raised(mask.value) if is_alone else mask.value, like)
        shown = total or build.full(g, [], 0.0, like)
        choices = (hidden, shown) if mask.hides_where else (shown, hidden)
        total = g.call(aten.where.self, mask.condition, *choices)
    return total


def _raised(value: float) -> float:
    return max(value, _LOWEST_FINITE_MASK) if math.isfinite(value) else value


def _with_raised_floor(g: Rewriter, mask: Node) -> Node:
    """For a mask that chooses between two numbers, such as zero and the lowest float."""
    if g.op(mask) is not aten.where or g.is_constant(mask):
        return mask
    first, second = (g.scalar(choice) for choice in mask.args[1:])
    if first is None or second is None or (_raised(first), _raised(second)) == (first, second):
        return mask
    return g.call(aten.where.self, mask.args[0], *(build.full(g, [], _raised(v), mask) for v in (first, second)))


def _may_overflow(g: Rewriter, attention: Attention, mask: Node) -> bool:
    """Whether the highest value in a row of the mask may be finite, and yet too low for CUDA's kernel."""
    if dtype(mask) not in (torch.float32, torch.bfloat16) or _has_live_rows(g, mask, _LOWEST_FINITE_MASK):
        return False
    if _fills(attention) == attention.masks:
        return len(attention.masks) > 1 and any(_overflows(fill.value) for fill in _fills(attention))
    if (constant := g.value(mask)) is not None:
        return any(map(_overflows, constant.amax(-1).unique().tolist()))
    return any(choice is None or _overflows(choice) for choice in _choices(g, mask))


def _overflows(value: float) -> bool:
    return -math.inf < value * math.log2(math.e) < torch.finfo(torch.float32).min


def _with_low_values_halved(g: Rewriter, mask: Node) -> Node:
    """Halves each value's distance below `_LOWEST_FINITE_MASK`. That is enough, and keeps their order and -inf."""
    halved = g.call(aten.add.Tensor, build.full(g, [], _LOWEST_FINITE_MASK / 2, mask), mask, alpha=0.5)
    return g.call(aten.maximum.default, mask, halved)


def _as_addend(g: Rewriter, mask: Node, like: Node) -> Node:
    """The mask as adding it to the scores converts it. The fused op would read a caller's bools another way."""
    if g.sure_dtypes.certainty(mask) < Certainty.AT_LEAST and dtype(mask) == dtype(like):
        return g.call(aten.mul.Tensor, mask, build.full(g, [1], 1.0, like))
    return build.cast(g, mask, dtype(like))


def _has_live_rows(g: Rewriter, mask: Node, floor: float) -> bool:
    """Whether every query is sure to have a key whose mask is above `floor`."""
    if (constant := g.value(mask)) is not None:
        return bool((constant.amax(-1) > floor).all())
    if (values := triangle(g, mask)) is not None:
        return bool(values[0] > floor)
    return all(choice is not None and choice > floor for choice in _choices(g, mask))


def _choices(g: Rewriter, mask: Node) -> list[float | None]:
    """The values that the mask is made of. None stands for any."""
    return [g.scalar(choice) for choice in mask.args[1:]] if g.op(mask) is aten.where else [None]


def _hides_anything(g: Rewriter, attention: Attention) -> bool:
    """Whether a fill may overwrite any score."""
    for fill in _fills(attention):
        values = triangle(g, fill.condition)
        if values is None or (values == fill.hides_where).any():
            return True
    return False


def _without_hidden_queries(g: Rewriter, attention: Attention, mask: Node) -> Node:
    """The queries, with zeros for those whose scores are all overwritten, if a NaN among them could get out."""
    queries, fills = attention.queries, _fills(attention)
    # A row that is filled with -inf gives NaNs anyway.
    gives_nans = not attention.zeroes_dead_rows and all(fill.value == -math.inf for fill in fills)
    if not fills or gives_nans or _has_live_rows(g, mask, _ABSORBING) or is_finite_with(g, queries, attention.values):
        return queries
    hidden = [f.condition if f.hides_where else g.call(aten.logical_not.default, f.condition) for f in fills]
    anywhere = reduce(lambda one, other: g.call(aten.logical_or.default, one, other), hidden)
    return g.call(aten.where.self, g.call(aten.all.dim, anywhere, -1, True), build.full(g, [], 0.0, queries), queries)


def restore_nans(g: Rewriter, result: Node, queries: Node, keys: Node, values: Node, *, is_causal: bool) -> Node:
    """The result of the fused op without a mask, with the NaNs that it gives when it has one."""
    is_short = not is_static(shape(keys)[-2:-1]) or shape(keys)[-2] < _KEYS_THAT_SHOW_A_NAN
    if is_short and not is_finite_with(g, queries, values):
        result = _add_nans(g, result, _nans_along(g, queries, [-1], is_causal))
    if (is_short or is_causal) and not is_finite_with(g, keys, values):
        if shape(keys)[:-2] != shape(result)[:-2]:
            raise Refusal("a NaN among the keys would reach fewer outputs", "Pass is_causal, or no mask, in the model.")
        # `is_causal` skips the later keys. Otherwise a NaN is lost only if every key has one, so one key tells.
        telling = keys if is_causal else g.call(aten.slice.Tensor, keys, -2, 0, 1)
        result = _add_nans(g, result, _nans_along(g, telling, [-2, -1], is_causal))
    return result


def _nans_along(g: Rewriter, node: Node, dims: list[int], was_masked: bool) -> Node:
    """NaN where these dimensions hold one, and zero elsewhere. A plain sum could overflow.

    An infinite score plus a mask's -inf was a NaN, so where there was a mask an infinity counts as one.
    """
    zeros = g.call(aten.mul.Tensor, node, 0) if was_masked else g.call(aten.clamp.default, node, 0, 0)
    return g.call(aten.sum.dim_IntList, zeros, dims, True)


def _add_nans(g: Rewriter, result: Node, nans: Node) -> Node:
    """Only the NaNs of `nans` have any effect."""
    return g.call(aten.add.Tensor, result, nans, alpha=0)


RULES = (recognize_attention,)
