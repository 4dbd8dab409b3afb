"""Finds the tables that an integer input indexes, and so the values that it may take."""

from collections.abc import Iterator
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, is_tensor, nodes_in, packet, placeholders, shape, subgraphs

# These hand on some or all of the values of their operands.
_HAND_ON = frozenset(
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze ravel permute transpose t expand expand_as "
    "slice select narrow split split_with_sizes chunk unbind getitem cat stack repeat flip roll pad constant_pad_nd "
    "contiguous clone detach alias to _to_copy type_as where masked_fill clamp clamp_min clamp_max remainder".split()
)
_INDEX_ALONG_A_DIM = frozenset(
    "index_select gather take_along_dim index_copy index_add index_fill index_reduce "
    "scatter scatter_add scatter_reduce".split()
)


def index_range(source: Node) -> range | None:
    """The values of `source` that fit every table that it indexes. None if it indexes none of a static size."""
    ranges = []
    pending, seen = [(source, 0)], {source}
    while pending:
        node, shift = pending.pop()
        for user in node.users:
            sizes = [size for size in _table_sizes(user, node) if isinstance(size, int)]
            ranges += [range(max(-shift, 0), size - shift) for size in sizes]
            for follower, step in _followers(user, node):
                if follower not in seen:
                    seen.add(follower)
                    pending.append((follower, shift + step))
    if not ranges:
        return None
    return range(max(each.start for each in ranges), min(each.stop for each in ranges)) or None


def _name(node: Node) -> str:
    """The op's name, which its in-place form shares."""
    return str(getattr(packet(node), "__name__", "")).removesuffix("_")


def _followers(user: Node, node: Node) -> Iterator[tuple[Node, int]]:
    """The nodes through which `user` hands on the values of `node`, each with the constant that it adds to them."""
    if is_tensor(user) and (dtype(user).is_floating_point or dtype(user).is_complex):
        return
    name = _name(user)
    if name in _HAND_ON:
        yield user, 0
    elif name in ("add", "sub") and len(user.args) == 2 and isinstance(step := user.args[1], int):
        yield user, step if name == "add" else -step
    for body in subgraphs(user):
        # The operands of a branch or a region come last among the call's arguments.
        operands = [operand for operand in nodes_in(user.args) if operand.op != "get_attr"]
        pairs = zip(reversed(operands), reversed(placeholders(body.graph)), strict=False)
        yield from ((inner, 0) for outer, inner in pairs if outer is node)


def _table_sizes(user: Node, node: Node) -> list[Any]:
    """The sizes of the dimensions that `user` indexes with `node`."""
    if not isinstance(user.target, OpOverload):
        return []
    name, given = _name(user), arguments(user)
    if name in ("index", "index_put"):
        return [shape(given["self"])[dim] for dim, index in enumerate(given["indices"]) if index is node]
    if packet(user) is aten.one_hot and given["num_classes"] > 0:
        return [given["num_classes"]]
    if given.get("indices", given.get("index")) is not node:
        return []
    if "embedding" in name and "weight" in given:
        return [shape(given["weight"])[0]]
    if name in _INDEX_ALONG_A_DIM and given["dim"] is not None and shape(given["self"]):
        return [shape(given["self"])[given["dim"]]]
    return []
