"""Where the NaNs among the queries, keys and values of attention can come from.

A NaN in one row of the values reaches every query, even through a mask, since 0 * NaN is NaN. So if the queries or
keys can hold a NaN only when the values do, it does not matter what a rewrite makes of theirs.
"""

import math

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from frostfold.analysis import ops
from frostfold.analysis.constants import Reason
from frostfold.common.op_traits import Trait
from frostfold.graph.nodes import arguments, aten, dtype, fake, has, is_getitem, is_tensor, operand, packet, rank, shape
from frostfold.rewriting.rewriter import Rewriter

_MOST_VISITED = 256
_NORMS = ops.named("layer_norm rms_norm group_norm")
_CONVS = ops.named("conv1d conv2d conv3d convolution")
_CUTS = ops.named("slice select narrow split split_with_sizes tensor_split chunk unbind diagonal unfold")
# A NaN or an infinity in any operand of these leaves one in the result.
_SPREADING = ops.named("add sub mul clone contiguous repeat repeat_interleave layer_norm rms_norm")


def is_finite_with(g: Rewriter, node: Node, values: Node) -> bool:
    """Whether `node` is finite, short of overflow, unless whole rows of `values` are not."""
    sources = _projected_from(g, values)
    if not sources:
        return False
    seen, pending = set(sources), [node]
    while pending:
        node = pending.pop()
        if node in seen or not _holds_floats(node):
            continue
        seen.add(node)
        if g.is_constant(node):
            value = g.value(node) if is_tensor(node) else None
            if value is not None and not value.isfinite().all():
                return False
        elif len(seen) > _MOST_VISITED or not _keeps_finite(g, node):
            return False
        elif has(node, Trait.ONE_DTYPE):
            pending += [source for source in node.all_input_nodes if not _is_weight(g, source)]
        else:
            pending += [source for source in node.all_input_nodes if not ops.reads_only_metadata(node, source)]
    return True


def _holds_floats(node: Node) -> bool:
    if is_tensor(node):
        return dtype(node).is_floating_point or dtype(node).is_complex
    return isinstance(fake(node), (list, tuple))


def _is_weight(g: Rewriter, node: Node) -> bool:
    return g.constants.reasons[node] in (None, Reason.QUANTIZED)


def _only_moves(g: Rewriter, node: Node) -> bool:
    is_move = is_getitem(node) or has(node, Trait.VIEW, Trait.RESHAPE, Trait.CAST)
    return g.op(node) is not None and is_move and node.target is not aten.view.dtype


def _keeps_finite(g: Rewriter, node: Node) -> bool:
    op = g.op(node)
    if op is None:
        return False
    if _only_moves(g, node):
        return True
    if op in _NORMS:
        return bool(arguments(node)["eps"] != 0)
    if op is aten.div:
        return bool(g.scalar(node.args[1]))
    literals = (leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, float))
    return has(node, Trait.KEEPS_FINITE) and all(map(math.isfinite, literals))


def _projected_from(g: Rewriter, values: Node) -> set[Node]:
    """The inputs of the layers behind `values`. One NaN in any of them spoils whole rows of the values."""
    sources: set[Node] = set()
    seen: set[Node] = set()
    pending = [(values, False)]
    while pending and len(seen) < _MOST_VISITED:
        node, is_cut = pending.pop()
        op = g.op(node)
        if node in seen or g.is_constant(node) or not _holds_floats(node):
            continue
        seen.add(node)
        if _is_projection(g, node):
            if not is_cut or _has_every_position(values, node):
                sources.add(operand(node))
        elif _only_moves(g, node):
            pending.append((operand(node), is_cut or op in _CUTS))
        elif op in _SPREADING or (op is aten.cat and arguments(node)["dim"] % rank(node) == rank(node) - 2):
            pending += [(source, is_cut) for source in node.all_input_nodes]
    return sources


def _is_projection(g: Rewriter, node: Node) -> bool:
    """Whether it is a layer that reads all of its input, and makes each of its channels from all of theirs."""
    if g.op(node) in _CONVS:
        return arguments(node)["groups"] == 1 and set(arguments(node)["stride"]) <= {1}
    return g.op(node) is aten.linear


def _has_every_position(values: Node, layer: Node) -> bool:
    """Whether the values have a row for each position of the layer's result, so that only channels were cut away."""
    if shape(values)[:-1] == shape(layer)[:-1]:
        return True
    channels = shape(layer)[-1 if packet(layer) is aten.linear else 1]
    rows = shape(values)[0] * shape(values)[-2]
    return 0 not in shape(layer) and bool(rows * channels % math.prod(shape(layer)) == 0)
