"""Whether a temporary is read again, and so whether an op may write its result into it."""

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import has_data_dependent_size, is_kept, under_mode_switch
from frostfold.analysis.layouts import has_same_layout, is_contiguous, is_dense
from frostfold.analysis.shapes import doubtful_shapes
from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph.nodes import (
    ancestors,
    aten,
    dtype,
    expression,
    fake,
    is_tensor,
    nodes_in,
    op_name,
    operand,
    rank,
    shape,
)
from frostfold.graph.program import Program

# These are not elementwise, but they too read no element after writing it.
_FILLS = ops.named("fill tril triu")
_GIVE_CONTIGUOUS = ops.named("masked_fill tril triu")
_GIVE_BOOLS = ops.with_trait(Trait.COMPARISON) | ops.named("logical_not logical_and logical_or logical_xor")


def _has_type_of(value: Any, node: Node) -> bool:
    sizes = tuple(map(expression, value.shape))
    return (value.dtype, sizes) == (dtype(node), shape(node)) and has_same_layout(value, fake(node))


def _is_last_use(write: Node, target: Node, position: dict[Node, int]) -> bool:
    """Whether `target` is a temporary whose storage nothing reads after `write`."""

    def earlier_views(node: Node) -> list[Node]:
        return [user for user in node.users if position[user] < position[write] and node in ops.aliased_inputs(user)]

    bases = ops.storage_of(target)
    if any(base.op == "placeholder" or ops.is_opaque(base) for base in bases):
        return False
    return all(position[user] <= position[write] for view in ancestors(bases, earlier_views) for user in view.users)


def can_overwrite(node: Node, target: Node, position: dict[Node, int]) -> bool:
    """Whether `node` could put its result into `target`, one of its inputs."""
    if not is_tensor(target) or not _has_type_of(fake(node), target) or not _is_last_use(node, target, position):
        return False
    others = nodes_in((node.args, node.kwargs))
    others.remove(target)
    return set(ops.storage_of(target)).isdisjoint(ops.storage_of(*others))


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in op._schema.arguments]


@cache
def twin_of(op: OpOverload) -> Any:
    """`add` for `add_` and `add_` for `add`, for elementwise ops. None for any other."""
    name, is_in_place = op.overloadpacket.__name__, op._schema.is_mutable
    if name.startswith("__"):
        other = "__" + name[3:] if is_in_place else "__i" + name[2:]
    else:
        other = name[:-1] if is_in_place else name + "_"
    if op.namespace != "aten" or not hasattr(aten, other):
        return None
    family = getattr(aten, other)
    for twin in (getattr(family, overload) for overload in family.overloads()):
        if _parameters(twin) == _parameters(op) and twin._schema.is_mutable != is_in_place:
            functional = twin if is_in_place else op
            is_elementwise = torch.Tag.pointwise in functional.tags or has_trait(op_name(functional), Trait.ELEMENTWISE)
            return twin if is_elementwise or functional.overloadpacket in _FILLS else None
    return None


def functional_twins(program: Program) -> dict[Node, OpOverload]:
    """The in-place ops that could be functional, each with the op that it would be.

    `y = x.relu_()` is `y = x.relu()` if `x` is a temporary that nothing reads afterwards except as `y`.
    """
    nodes = list(program.graph.nodes)
    in_place = [node for node in nodes if isinstance(node.target, OpOverload) and node.target._schema.is_mutable]
    if not in_place or any(ops.reads_storage(node) or ops.changes_metadata(node) for node in nodes):
        return {}
    position = {node: index for index, node in enumerate(nodes)}
    untouchable = under_mode_switch(program.graph).union(doubtful_shapes(program))
    twins = {}
    for node in in_place:
        twin = twin_of(node.target)
        if twin is None or is_kept(node) or node in untouchable or ops.is_random(node):
            continue
        if any(map(has_data_dependent_size, node.all_input_nodes)):
            continue
        if _is_last_use(node, operand(node), position) and _gives_same_type(twin, node):
            twins[node] = twin
    return twins


def _gives_same_type(functional: OpOverload, node: Node) -> bool:
    """Whether the functional op gives a result with the dtype and layout of the operand that `node` writes."""
    op, target = functional.overloadpacket, operand(node)
    if op in _GIVE_BOOLS and dtype(target) != torch.bool:
        return False
    # An operand without dimensions does not widen one that has some.
    promoting = (other for other in node.all_input_nodes if is_tensor(other) and (rank(other) or not rank(target)))
    if any(torch.promote_types(dtype(other), dtype(target)) != dtype(target) for other in promoting):
        return False
    return is_contiguous(fake(target)) if op in _GIVE_CONTIGUOUS else is_dense(fake(target))
