"""softmax(q k^T * scale + mask) v becomes `scaled_dot_product_attention`."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, is_static, is_tensor, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import FLOATS, LAYERS
from frostfold.rewriting.matchers.masks import triangle
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.views import permutation

_PRODUCTS = (aten.matmul, aten.bmm)
_SOFTMAXES = ops.named("softmax _softmax _safe_softmax")
#: At or below this, a score's weight is zero beside that of any real score.
HIDDEN = -1e9
# At or below this, adding a score changes nothing, so adding the value is the same as filling with it.
_ABSORBING = -1e30
_SWAMPS_HALF_PRECISION = -16.0
# With fewer, the fused op on a CPU takes the row of a NaN query for a masked one.
_KEYS_THAT_SHOW_A_NAN = 32
_FARTHEST_PROJECTION = 16


@dataclass
class Scores:
    product: Node
    scale: float = 1.0
    #: Outermost first: a value that is added, or (condition, value where it is true, value where it is false).
    masks: list[Node | tuple[Node, float, float]] = field(default_factory=list)


def _without_scale(g: Rewriter, node: Node) -> tuple[Node, float]:
    scale = 1.0
    while g.private_op(node) in (aten.mul, aten.div) and len(node.args) == 2 and not node.kwargs:
        pairs: Any = [node.args, node.args[::-1]] if g.op(node) is aten.mul else [node.args]
        found = next(((x, k) for x, number in pairs if is_tensor(x) and (k := g.scalar(number))), None)
        if found is None or dtype(found[0]) != dtype(node) or not math.isfinite(found[1]):
            break
        node, scale = found[0], scale * (found[1] if g.op(node) is aten.mul else 1 / found[1])
    return node, scale


def _read_scores(g: Rewriter, node: Node, depth: int = 0) -> Scores | None:
    """The caller vouches for the readers of the outermost node. Those within must have no others."""
    op = g.private_op(node) if depth else g.op(node)
    inner, scale = _without_scale(g, node)
    if (op if inner is node else g.private_op(inner)) in _PRODUCTS:
        return Scores(inner, scale)
    if op is aten.baddbmm and (beta := arguments(node)["beta"]) in (0, 1) and g.is_constant(arguments(node)["alpha"]):
        return Scores(node, arguments(node)["alpha"], [operand(node)] if beta else [])
    if depth > 3 or op not in (aten.add, aten.masked_fill, aten.where):
        return None
    given = arguments(node)
    readings: list[tuple[Any, Any]] = []
    if op is aten.add and given["alpha"] == 1 and all(map(is_tensor, node.args)):
        readings = [(given["self"], given["other"]), (given["other"], given["self"])]
    elif op is aten.masked_fill and (value := g.scalar(given["value"])) is not None:
        readings = [(given["self"], (given["mask"], value, 0.0))]
    elif op is aten.where and (value := g.scalar(given["other"])) is not None:
        readings = [(given["self"], (given["condition"], 0.0, value))]
    elif op is aten.where and (value := g.scalar(given["self"])) is not None:
        readings = [(given["other"], (given["condition"], value, 0.0))]
    for rest, mask in readings:
        alike = is_tensor(rest) and (shape(rest), dtype(rest)) == (shape(node), dtype(node))
        if alike and (scores := _read_scores(g, rest, depth + 1)):
            scores.masks.insert(0, mask)
            return scores
    return None


def _zeroes_dead_rows(g: Rewriter, node: Node) -> Node | None:
    """The softmax in where(not any(not (scores == -inf)), 0, softmax(scores)), as attention itself is decomposed."""
    if g.private_op(node) is not aten.where or g.op(softmax := operand(node, 2)) not in _SOFTMAXES:
        return None
    chain = [operand(node)]
    for expected in (aten.logical_not, aten.any, aten.logical_not, aten.eq):
        if g.op(chain[-1]) is not expected:
            return None
        chain.append(operand(chain[-1]))
    reduction, zeros = arguments(chain[1]), triangle(g, operand(node, 1))
    along_keys = reduction.get("dim") in (-1, rank(node) - 1) and reduction["keepdim"]
    if not along_keys or g.scalar(chain[3].args[1]) != -math.inf or zeros is None or zeros.any():
        return None
    return softmax if chain[4] is operand(softmax) else None


def _without_casts(g: Rewriter, node: Node) -> Node:
    while g.private_op(node) in ops.CASTS and dtype(operand(node)) in FLOATS:
        node = operand(node)
    return node


def _has_live_rows(g: Rewriter, mask: Node, floor: float) -> bool:
    """Whether every query is sure to have a key whose mask is above `floor`."""
    if (constant := g.value(mask)) is not None:
        return bool((constant.amax(-1) > floor).all())
    if (values := triangle(g, mask)) is not None:
        return bool(values[0] > floor)
    choices = [g.scalar(choice) for choice in mask.args[1:]] if g.op(mask) is aten.where else [None]
    return all(choice is not None and choice > floor for choice in choices)


def _additive_mask(g: Rewriter, scores: Scores) -> Node | None:
    like, total = scores.product, None
    for position, mask in enumerate(scores.masks):
        if not isinstance(mask, Node):
            condition, *values = mask
            mask = g.call(aten.where.self, condition, *(build.full(g, [], value, like) for value in values))
            fill, is_innermost = sum(values), position == len(scores.masks) - 1
            is_never_all = len(scores.masks) == 1 and fill <= max(HIDDEN, torch.finfo(dtype(like)).min)
            if not (
                fill == -math.inf
                or (fill <= _ABSORBING and is_innermost)
                or (is_never_all and _has_live_rows(g, mask, -1))
            ):
                raise Refusal(
                    f"filling scores with {fill:g} differs from adding it, where a whole row is masked",
                    "Fill masked scores with -inf.",
                )
        total = build.add(g, total, build.cast(g, mask, dtype(like)))
    return total


def _untransposed(g: Rewriter, node: Node) -> tuple[Node, float]:
    """The keys and their scale, from the right-hand side of the first product."""
    node, scale = _without_scale(g, node)
    if g.private_op(node) not in ops.PERMUTES:
        return build.transpose(g, node), scale
    *batch, depth, length = permutation(node)
    keys, inner_scale = _without_scale(g, operand(node))
    return build.permute(g, keys, [*batch, length, depth]), scale * inner_scale


@rule("recognize-attention", _PRODUCTS, exact=False)
def recognize_attention(g: Rewriter, node: Node) -> Replacement:
    weights, values = _without_casts(g, operand(node)), operand(node, 1)
    guarded = _zeroes_dead_rows(g, weights)
    softmax = guarded or weights
    if g.op(softmax) not in _SOFTMAXES or arguments(softmax)["dim"] not in (-1, rank(softmax) - 1):
        return None
    raw = operand(softmax)
    scores = _read_scores(g, _without_casts(g, raw)) if len(raw.users) == (2 if guarded else 1) else None
    if scores is None or rank(node) not in (3, 4) or dtype(node) not in FLOATS or dtype(scores.product) != dtype(node):
        return None
    if dtype(softmax).itemsize < dtype(node).itemsize:
        return None
    if sum(g.op(user) is not aten.full_like for user in softmax.users) > 1:
        raise Refusal(
            "the attention weights are also used elsewhere", "It would go if the model had no other use for that value."
        )
    first = int(g.op(scores.product) is aten.baddbmm)
    queries, query_scale = _without_scale(g, operand(scores.product, first))
    keys, key_scale = _untransposed(g, operand(scores.product, first + 1))
    if any(shape(value)[:-2] != shape(node)[:-2] for value in (queries, keys, values)) or not is_static(
        shape(node)[-1:]
    ):
        return None
    if shape(values)[-1] != shape(queries)[-1]:
        raise Refusal("torch has no fused kernel for values of another width than the keys")
    scale = scores.scale * query_scale * key_scale
    if not scale > 0:
        return None
    mask = _additive_mask(g, scores)
    if mask and dtype(node).itemsize < 4 and not _has_live_rows(g, mask, _SWAMPS_HALF_PRECISION):
        raise Refusal("in half precision a mask over a whole row swamps its scores, and in the fused op it would not")

    def with_heads(value: Node) -> Node:
        sizes = (1,) * (rank(node) - rank(value)) + shape(value)
        return build.reshape(g, value, sizes if rank(node) == 4 else (sizes[0], 1, *sizes[1:]))

    inputs = map(with_heads, filter(None, (queries, keys, values, mask)))
    result = build.reshape(g, g.call(aten.scaled_dot_product_attention.default, *inputs, scale=scale), shape(node))
    if guarded or g.op(softmax) is aten._safe_softmax:
        return result
    # Where softmax gives a row of NaN, the fused op may give zeros. Each of these terms is NaN in just those rows.
    signs = []
    if mask and not _has_live_rows(g, mask, -math.inf):
        signs.append(g.call(aten.softmax.int, mask, -1))
    has_many_keys = is_static(shape(keys)[-2:]) and shape(keys)[-2] >= _KEYS_THAT_SHOW_A_NAN
    if not has_many_keys and _projected_from(g, queries) is not _projected_from(g, values):
        signs.append(queries)
    for sign in signs:
        result = g.call(aten.add.Tensor, result, g.call(aten.sum.dim_IntList, sign, [-1], True), alpha=0)
    return result


def _projected_from(g: Rewriter, node: Node) -> Node:
    """The input of the projection behind `node`. If queries and values share it, they share their NaNs too."""
    for _ in range(_FARTHEST_PROJECTION):
        sources = [source for source in node.all_input_nodes if not g.is_constant(source)]
        if not g.op(node) or not sources:
            break
        if g.op(node) in LAYERS:
            return sources[0]
        node = sources[0]
    return node


RULES = (recognize_attention,)
