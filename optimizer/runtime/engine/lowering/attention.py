"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from frostfold.runtime.engine.kernels.attention import Attention
from frostfold.runtime.engine.kernels.single_query import MOST_PIECES, partial_size
from frostfold.runtime.engine.lowering.builder import Builder, lowers
from frostfold.runtime.engine.plan.expressions import Computed, Literal, apply
from frostfold.runtime.engine.plan.sizes import is_static
from frostfold.runtime.engine.plan.views import External, View

# A block's queries and results are on the stack.
_WIDEST_HEAD, _LARGEST_GROUP = 512, 128
# From this many queries on, keys and values are read often enough to be worth gathering by head.
_MANY_QUERIES = 256


@lowers("scaled_dot_product_attention")
def attention(b: Builder, queries: View, keys: View, values: View, mask: View | None, *options: Any) -> View:
    dropout, is_causal, scale, has_groups = options
    b.require_floats(queries, keys, values)
    b.require(dropout == 0 and not (is_causal and mask), "it drops weights, or has two masks")
    b.require(queries.rank == keys.rank == values.rank >= 3, "it has no heads")
    *batch, heads, length, depth = queries.sizes
    *_, key_heads, key_count, features = values.sizes
    b.require(is_static(depth, features) and max(depth, features) <= _WIDEST_HEAD, "its heads are dynamic or wide")
    b.require_sizes(keys.sizes, (*batch, key_heads, key_count, depth))
    b.require_sizes(values.sizes[:-3], batch)
    if is_causal:  # torch lets a NaN through from the values that no query sees
        b.require_at_most(key_count, length)
    group = heads // key_heads if has_groups and is_static(heads, key_heads) else 1
    b.require_equal(heads, key_heads * group)
    distinct_keys, distinct_values = _distinct_heads(b, keys), _distinct_heads(b, values)
    if is_static(heads) and distinct_keys.sizes[-3] == distinct_values.sizes[-3] != key_heads:
        keys, values, key_heads = distinct_keys, distinct_values, distinct_keys.sizes[-3]
        group = heads // key_heads

    # With positions outside the heads, which is how the next layer reads it.
    result = b.temporary((*batch, length, heads, features), b.dtype).move(-3, -2)
    mask = mask and b.broadcast(_additive_by_key(b, mask), (*batch, heads, key_count, length))
    output, queries = (view.unflatten(-3, key_heads, group) for view in (result, b.as_rows(queries)))
    keys, values = (b.as_rows(view) for view in (keys, values))
    # As many keys as queries are a sequence that attends to itself, and is hardly ever a single token.
    may_be_single = (length == 1 or (not is_static(length) and length != key_count)) and not is_causal
    partials, lanes = None, b.machine.lanes
    if may_be_single and depth % lanes == features % lanes == 0 and group <= _LARGEST_GROUP:
        partials = b.temporary((*batch, key_heads, group, MOST_PIECES, partial_size(features, lanes)), torch.float32)
    # A cache is not gathered, since that would copy it for every token.
    is_cache = may_be_single and isinstance(keys.buffer, External)
    if not is_cache and (not is_static(length) or length >= _MANY_QUERIES):
        keys, values = (view if view.strides[-2] == view.sizes[-1] else b.copy(view) for view in (keys, values))
    mask = mask and mask.unflatten(-3, key_heads, group)
    keys, values = keys.insert(-3, group), values.insert(-3, group)
    factor = Literal.of(1 / math.sqrt(depth) if scale is None else scale)
    b.add(Attention(output, Computed(), queries, keys, values, mask, factor, is_causal, partials))
    return result


def _distinct_heads(b: Builder, view: View) -> View:
    """Without the repeats that a model makes for the heads of a group, so that those need not be copied."""
    source = b.remembered.get(("reshaped from", view))
    if source is None or source.rank != view.rank + 1 or source.strides[-3] != 0 or not is_static(*source.sizes[-4:-2]):
        return view
    is_by_head = (source.sizes[:-4], source.sizes[-2:]) == (view.sizes[:-3], view.sizes[-2:])
    return source.select(-3, 0) if is_by_head else view


def _additive_by_key(b: Builder, mask: View) -> View:
    """[heads, key, query] in fp32, made once for all layers. What the mask repeats is not stored again."""
    b.require(mask.rank >= 2 and mask.dtype in (torch.bool, b.dtype), "its mask has another dtype")
    if ("mask", mask) not in b.remembered:
        distinct = by_key = mask.move(-1, -2)
        for dim in (dim for dim in range(mask.rank) if by_key.strides[dim] == 0):
            distinct = distinct.narrow(dim, 0, 1)
        additive = apply("where", distinct, 0, -math.inf) if mask.dtype == torch.bool else distinct
        stored = b.store(b.temporary(distinct.sizes, torch.float32), additive)
        b.remembered["mask", mask] = stored.expand(by_key.sizes)
    return b.remembered["mask", mask]
