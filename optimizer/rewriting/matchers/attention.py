"""Reads softmax(q k^T * scale + mask) v, in any of the ways in which it is written."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, is_static, is_tensor, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import FLOATS
from frostfold.rewriting.matchers.masks import triangle
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rules.views import permutation

PRODUCTS = (aten.matmul, aten.bmm)
_SOFTMAXES = ops.named("softmax _softmax _safe_softmax")
_MOST_MASKS = 4


@dataclass(frozen=True)
class Fill:
    """A mask that overwrites scores with `value`, where `condition` equals `hides_where`."""

    condition: Node
    hides_where: bool
    value: float


@dataclass
class _Scores:
    product: Node
    scale: float = 1.0
    masks: list[Node | Fill] = field(default_factory=list)


@dataclass(frozen=True)
class Attention:
    """The operands have the same leading dimensions, with positions along the second to last."""

    queries: Node
    keys: Node
    values: Node
    scale: float
    #: In the order in which they are applied. A node is added to the scores.
    masks: list[Node | Fill]
    #: Whether anything else reads the result of the softmax.
    shares_weights: bool
    #: Whether a query whose scores are all -inf gets zeros, as in the fused op. A plain softmax gives it NaNs.
    zeroes_dead_rows: bool


def read_attention(g: Rewriter, node: Node) -> Attention | None:
    """`node` is the product of the weights and the values. This may build views of the keys."""
    weights, values = _without_casts(g, operand(node)), operand(node, 1)
    guarded = _softmax_in_guard(g, weights)
    softmax = guarded or weights
    if g.op(softmax) not in _SOFTMAXES or arguments(softmax)["dim"] not in (-1, rank(softmax) - 1):
        return None
    raw = operand(softmax)
    if len(raw.users) != (2 if guarded else 1) or rank(node) not in (3, 4) or dtype(node) not in FLOATS:
        return None
    scores = _read_scores(g, _without_casts(g, raw))
    if scores is None or dtype(scores.product) != dtype(node) or dtype(softmax).itemsize < dtype(node).itemsize:
        return None
    first = 1 if g.op(scores.product) is aten.baddbmm else 0
    queries, query_scale = _without_scale(g, operand(scores.product, first))
    keys, key_scale = _untransposed(g, operand(scores.product, first + 1))
    scale = scores.scale * query_scale * key_scale
    is_broadcast = any(shape(value)[:-2] != shape(node)[:-2] for value in (queries, keys, values))
    if is_broadcast or not is_static(shape(node)[-1:]) or not scale > 0:
        return None
    shares_weights = len(ops.readers(softmax)) > 1
    zeroes_dead_rows = guarded is not None or g.op(softmax) is aten._safe_softmax
    return Attention(queries, keys, values, scale, scores.masks, shares_weights, zeroes_dead_rows)


def _without_scale(g: Rewriter, node: Node) -> tuple[Node, float]:
    """The value that `node` is a multiple of, and the factor."""
    scale = 1.0
    while g.private_op(node) in (aten.mul, aten.div) and len(node.args) == 2 and not node.kwargs:
        pairs: Any = [node.args, node.args[::-1]] if g.op(node) is aten.mul else [node.args]
        found = next(((x, k) for x, number in pairs if is_tensor(x) and (k := g.scalar(number))), None)
        if found is None or g.is_constant(node):  # a constant's scale will fold
            break
        source, factor = found
        keeps_dtype = g.sure_dtypes.follows(node, source) or g.op(source) in PRODUCTS
        if dtype(source) != dtype(node) or not keeps_dtype or not math.isfinite(factor):
            break
        scale *= factor if g.op(node) is aten.mul else 1 / factor
        node = source
    return node, scale


def _without_casts(g: Rewriter, node: Node) -> Node:
    while g.private_op(node) in ops.CASTS and dtype(operand(node)) in FLOATS:
        node = operand(node)
    return node


def _untransposed(g: Rewriter, node: Node) -> tuple[Node, float]:
    """The keys and their scale, from the right-hand side of the first product."""
    node, scale = _without_scale(g, node)
    if g.private_op(node) not in ops.PERMUTES:
        return build.transpose(g, node), scale
    *batch, depth, length = permutation(node)
    keys, inner_scale = _without_scale(g, operand(node))
    return build.permute(g, keys, [*batch, length, depth]), scale * inner_scale


def _read_scores(g: Rewriter, node: Node, depth: int = 0) -> _Scores | None:
    """The caller vouches for the readers of the outermost node. Those within must have no others."""
    op = g.private_op(node) if depth else g.op(node)
    inner, scale = _without_scale(g, node)
    if (op if inner is node else g.private_op(inner)) in PRODUCTS:
        return _Scores(inner, scale)
    if op is aten.baddbmm:
        alpha, beta = arguments(node)["alpha"], arguments(node)["beta"]
        if beta not in (0, 1) or not g.is_constant(alpha):
            return None
        return _Scores(node, alpha, [operand(node)] if beta else [])
    if depth >= _MOST_MASKS or op not in (aten.add, aten.masked_fill, aten.where):
        return None
    for rest, mask in _as_masked(g, node):
        is_alike = is_tensor(rest) and (shape(rest), dtype(rest)) == (shape(node), dtype(node))
        if is_alike and (scores := _read_scores(g, rest, depth + 1)):
            scores.masks.append(mask)
            return scores
    return None


def _as_masked(g: Rewriter, node: Node) -> list[tuple[Any, Node | Fill]]:
    """Each way to read `node` as scores and a mask."""
    op, given = g.op(node), arguments(node)
    if op is aten.add and given["alpha"] == 1 and all(map(is_tensor, node.args)):
        return [(given["self"], given["other"]), (given["other"], given["self"])]
    if op is aten.masked_fill and (value := g.scalar(given["value"])) is not None:
        return [(given["self"], Fill(given["mask"], True, value))]
    if op is aten.where and (value := g.scalar(given["other"])) is not None:
        return [(given["self"], Fill(given["condition"], False, value))]
    if op is aten.where and (value := g.scalar(given["self"])) is not None:
        return [(given["other"], Fill(given["condition"], True, value))]
    return []


def _softmax_in_guard(g: Rewriter, node: Node) -> Node | None:
    """The softmax in where(not any(not (scores == -inf)), 0, softmax(scores)), as attention itself is decomposed."""
    if g.private_op(node) is not aten.where or g.op(softmax := operand(node, 2)) not in _SOFTMAXES:
        return None
    chain = [operand(node)]
    for expected in (aten.logical_not, aten.any, aten.logical_not, aten.eq):
        if g.op(chain[-1]) is not expected:
            return None
        chain.append(operand(chain[-1]))
    _, reduction, _, comparison, scores = chain
    along_keys = arguments(reduction).get("dim") in (-1, rank(node) - 1) and arguments(reduction)["keepdim"]
    zeros = triangle(g, operand(node, 1))
    if not along_keys or g.scalar(comparison.args[1]) != -math.inf or zeros is None or zeros.any():
        return None
    return softmax if scores is operand(softmax) else None
