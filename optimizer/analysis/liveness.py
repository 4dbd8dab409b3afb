"""Whether a temporary is read again, and so whether an op may write its result into it."""

from typing import Any

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import has_same_layout
from frostfold.graph.nodes import ancestors, dtype, expression, fake, is_tensor, nodes_in, shape


def has_type_of(value: Any, node: Node) -> bool:
    sizes = tuple(map(expression, value.shape))
    return (value.dtype, sizes) == (dtype(node), shape(node)) and has_same_layout(value, fake(node))


def is_last_use(write: Node, target: Node, position: dict[Node, int]) -> bool:
    """Whether `target` is a temporary whose storage nothing reads after `write`."""

    def earlier_views(node: Node) -> list[Node]:
        return [user for user in node.users if position[user] < position[write] and node in ops.aliased_inputs(user)]

    bases = ops.storage_of(target)
    if any(base.op == "placeholder" or ops.is_opaque(base) for base in bases):
        return False
    return all(position[user] <= position[write] for view in ancestors(bases, earlier_views) for user in view.users)


def can_overwrite(node: Node, target: Node, position: dict[Node, int]) -> bool:
    """Whether `node` could put its result into `target`, one of its inputs."""
    if not is_tensor(target) or not has_type_of(fake(node), target) or not is_last_use(node, target, position):
        return False
    others = nodes_in((node.args, node.kwargs))
    others.remove(target)
    return set(ops.storage_of(target)).isdisjoint(ops.storage_of(*others))
