"""A select or slice moves up through ops that treat rows separately, so that only the rows it takes are computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, example_shape, is_static, is_tensor, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.views import axis_before, is_reshape

_COPIES = ops.named("to _to_copy contiguous clone")
_FARTHEST = 8  # how many ops a cut looks ahead for a matrix product that it would shrink

#: The axis along which each input must be cut. Inputs that are left out are used whole.
Cuts = dict[Node, int]


def _cuts(g: Rewriter, node: Node, axis: int) -> Cuts | None:
    """How to cut the inputs of `node` so that it computes only some positions along `axis`. None if it cannot."""
    op = g.op(node)
    if op is None or not is_tensor(node) or not isinstance(node.target, torch._ops.OpOverload):
        return None
    given, from_end = arguments(node), rank(node) - axis

    def broadcast(sources: list[Node]) -> Cuts:
        spanning = (source for source in sources if is_tensor(source) and rank(source) >= from_end)
        return {source: rank(source) - from_end for source in spanning if shape(source)[-from_end] != 1}

    if ops.is_elementwise(node) or op in _COPIES:
        cuts = broadcast(node.all_input_nodes)
        return cuts if all(shape(source)[dim] == shape(node)[axis] for source, dim in cuts.items()) else None
    if is_reshape(g, node) or op in ops.PERMUTES:
        before = axis_before(node, axis)
        return None if before is None else {operand(node): before}
    if op is aten.scaled_dot_product_attention and from_end == 2 and not given["is_causal"]:
        rows = [source for source in (given["query"], given["attn_mask"]) if source]
        return broadcast(rows) if not {given["key"], given["value"]}.intersection(rows) else None
    if op is aten.linear and rank(given["weight"]) == 2 and (given["bias"] is None or rank(given["bias"]) == 1):
        row_dims = 1
    elif op in (aten.layer_norm, aten.rms_norm):
        row_dims = len(given["normalized_shape"])
    elif op in (aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax):
        row_dims = rank(node) - given["dim"] % rank(node)
    else:
        return None
    is_used_once = list(given.values()).count(operand(node)) == 1
    return {operand(node): axis} if from_end > row_dims and is_used_once else None


def _spares_a_product(g: Rewriter, node: Node, axis: int, distance: int = 0) -> bool:
    cuts = _cuts(g, node, axis) if len(node.users) == 1 and distance < _FARTHEST and not g.is_constant(node) else None
    if cuts is None:
        return False
    if g.op(node) in (aten.linear, aten.scaled_dot_product_attention):
        return True
    return any(_spares_a_product(g, source, dim, distance + 1) for source, dim in cuts.items())


def _cutter(g: Rewriter, node: Node) -> Callable[[Node, int], Node]:
    """The cut that `node` makes, for any tensor and axis. It keeps the axis, even for a select."""
    given = arguments(node)
    if g.op(node) is aten.select:
        return lambda source, dim: g.call(aten.narrow.default, source, dim, given["index"], 1)
    return lambda source, dim: g.call_by_name(node.target, given | {"self": source, "dim": dim})


@rule("unread-work", (aten.select, aten.slice, aten.narrow), exact=False)
def cut_earlier(g: Rewriter, node: Node) -> Replacement:
    source = operand(node)
    axis = arguments(node)["dim"] % rank(source)
    kept: Any = 1 if g.op(node) is aten.select else shape(node)[axis]
    if len(node.all_input_nodes) > 1 or not is_static([kept]) or not 0 < 2 * kept <= example_shape(source)[axis]:
        return None
    if g.op(node) is aten.slice and kept > 1 and not is_static([shape(source)[axis]]):
        return None  # it is shorter than recorded when the dynamic size is 1
    cuts = _cuts(g, source, axis)
    if cuts is None or not _spares_a_product(g, source, axis):
        return None
    cut = _cutter(g, node)
    pieces = {value: cut(value, dim) for value, dim in cuts.items()}
    if is_reshape(g, source):
        result = build.reshape(g, pieces[operand(source)], (*shape(source)[:axis], kept, *shape(source)[axis + 1 :]))
    else:
        args, kwargs = torch.fx.node.map_arg((source.args, source.kwargs), lambda value: pieces.get(value, value))
        result = g.call(source.target, *args, **kwargs)
    return g.call(aten.squeeze.dim, result, axis) if g.op(node) is aten.select else result


RULES = (cut_earlier,)
