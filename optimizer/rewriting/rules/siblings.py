"""Layers that read one input become one wider layer and a split, and the split moves past what its pieces share."""

from dataclasses import replace

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import ancestors, arguments, aten, dtype, fake, is_getitem, is_static, operand, rank, shape
from frostfold.report.advice import NOT_RETURNED
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import LAYERS, Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.attention_options import ATTENTION_ALIGNMENT
from frostfold.rewriting.rules.views import is_reshape, permutation

SPLITS = ops.named("split split_with_sizes chunk")


def merged(g: Rewriter, layers: list[Layer]) -> dict[Node, Node]:
    """Each layer's piece of one wide layer."""
    first = layers[0]
    output_axis = 1 if first.geometry.transposed else 0
    weight = g.call(aten.cat.default, [layer.weight for layer in layers], output_axis)
    bias = None
    if any(layer.bias for layer in layers):
        biases = [layer.bias or build.full(g, [layer.channels], 0, like=weight) for layer in layers]
        bias = g.call(aten.cat.default, biases)
    wide = replace(first, weight=weight, bias=bias).build(g, checked=False)
    pieces = build.split(g, wide, [layer.channels for layer in layers], first.axis)
    return {layer.node: piece for layer, piece in zip(layers, pieces, strict=True)}


def mergeable(g: Rewriter, node: Node) -> list[Layer]:
    """Two or more layers, this one among them, that read the same input in the same way. Otherwise none."""
    layer = read_layer(g, node)
    if layer is None or layer.geometry.groups != 1:
        return []
    others = (read_layer(g, user) for user in layer.input.users)
    layers = [other for other in others if other and (other.geometry, other.kernel) == (layer.geometry, layer.kernel)]
    if len(layers) < 2:
        return []
    # A piece of the wide result has gaps, and closing them for these readers would cost more than the merge saves.
    free = [
        other
        for other in layers
        if other.node not in g.effects.returned and not any(map(g.effects.needs_strides, other.node.users))
    ]
    if layer not in free:
        raise Refusal(
            "its result must be a tensor of its own, which would take a copy",
            NOT_RETURNED,
        )
    free = _without_misaligning(g, free)
    return free if layer in free and len(free) > 1 else []


def _without_misaligning(g: Rewriter, layers: list[Layer]) -> list[Layer]:
    """Attention would have to copy operands whose rows a merge had misaligned."""
    aligned = [layer for layer in layers if layer.channels * dtype(layer.node).itemsize % ATTENTION_ALIGNMENT == 0]
    if len(aligned) == len(layers):
        return layers
    attending = [layer for layer in layers if _feeds_attention(g, layer.node)]
    return aligned if attending and all(layer in aligned for layer in attending) else layers


def _feeds_attention(g: Rewriter, node: Node) -> bool:
    views = ancestors([node], lambda view: [user for user in view.users if view in ops.aliased_inputs(user)])
    return any(g.op(user) is aten.scaled_dot_product_attention for view in views for user in view.users)


@rule("merge-siblings", LAYERS, exact=False)
def merge_siblings(g: Rewriter, node: Node) -> Replacement:
    layers = mergeable(g, node)
    return merged(g, layers) if layers else None


def _sole_readers(g: Rewriter, split: Node) -> list[Node] | None:
    """The one reader of each piece, in order."""
    by_position = {user.args[1]: user for user in split.users if is_getitem(user)}
    positions = range(len(fake(split)))
    if len(split.users) != len(positions) or by_position.keys() != set(positions):
        return None
    items = [by_position[position] for position in positions]
    if not all(map(g.private_op, items)):
        return None
    readers = [next(iter(item.users)) for item in items]
    return readers if len(readers) > 1 and g.effects.returned.isdisjoint(readers) else None


@rule("merge-views", SPLITS, exact=True)
def view_before_split(g: Rewriter, node: Node) -> Replacement:
    """Query, key and value are each cut into heads and transposed: do that once, and split afterwards."""
    readers, whole = _sole_readers(g, node), operand(node)
    if readers is None:
        return None
    dim = arguments(node)["dim"] % rank(whole)
    if all(g.op(reader) in ops.PERMUTES for reader in readers):
        order = permutation(readers[0])
        if any(permutation(reader) != order for reader in readers):
            return None
        viewed, dim = build.permute(g, whole, order), order.index(dim)
    elif all(is_reshape(g, reader) and rank(reader) == rank(whole) + 1 for reader in readers):
        before, after = shape(whole)[:dim], shape(readers[0])[dim + 1 :]
        if any((shape(reader)[:dim], shape(reader)[dim + 1 :]) != (before, after) for reader in readers):
            return None
        if after[1:] != shape(whole)[dim + 1 :]:
            return None
        viewed = build.reshape(g, whole, (*before, sum(shape(reader)[dim] for reader in readers), *after))
    else:
        return None
    sizes = [shape(reader)[dim] for reader in readers]
    return dict(zip(readers, build.split(g, viewed, sizes, dim), strict=True)) if is_static(sizes) else None
