"""Repeated key and value heads become `enable_gqa`. On a GPU, that can cost attention its fused kernel."""

from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.views import is_reshape


def _before_repeat(g: Rewriter, node: Node) -> Node | None:
    """The tensor of which `node` repeats each head several times in a row."""
    if rank(node) != 4:
        return None
    if node.target is aten.repeat_interleave.self_int and g.op(node):
        return operand(node) if arguments(node)["dim"] in (1, -3) else None
    if not is_reshape(g, node) or g.op(expanded := operand(node)) is not aten.expand or rank(expanded) != 5:
        return None
    batch, heads, repeats, *rest = shape(expanded)
    if shape(operand(expanded)) != (batch, heads, 1, *rest) or shape(node) != (batch, heads * repeats, *rest):
        return None
    return build.reshape(g, operand(expanded), (batch, heads, *rest))


@rule("attention-groups", (aten.scaled_dot_product_attention,), exact=False)
def share_heads(g: Rewriter, node: Node) -> Replacement:
    given = arguments(node)
    keys, values = _before_repeat(g, given["key"]), _before_repeat(g, given["value"])
    if keys is None or values is None or shape(keys)[:2] != shape(values)[:2]:
        return None
    if any(shape(given[name])[:-2] != shape(given["key"])[:-2] for name in ("query", "value")):
        return None
    return g.call_by_name(node.target, given | {"key": keys, "value": values, "enable_gqa": True})
