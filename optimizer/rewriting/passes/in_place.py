"""In-place ops on temporaries become functional for the rules, and in-place again afterwards."""

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects, has_data_dependent_size, is_kept, under_mode_switch
from frostfold.analysis.liveness import can_overwrite, has_type_of, is_last_use
from frostfold.analysis.shapes import doubtful_shapes
from frostfold.graph import marks
from frostfold.graph.nodes import (
    aten,
    is_getitem,
    operand,
)
from frostfold.graph.program import Program

_ELEMENTWISE = ops.named(
    "masked_fill fill tril triu hardtanh hardswish hardsigmoid leaky_relu elu selu celu gelu silu mish relu6 "
    "threshold clamp clip __and__ __or__ __xor__"
)


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in op._schema.arguments]


@cache
def _twin(op: OpOverload) -> Any:
    """`add` for `add_` and `add_` for `add`, for elementwise ops."""
    name = op.overloadpacket.__name__
    if name.startswith("__"):
        other = "__" + name[3:] if op._schema.is_mutable else "__i" + name[2:]
    else:
        other = name[:-1] if op._schema.is_mutable else name + "_"
    family = getattr(aten, other, None) if op.namespace == "aten" else None
    for twin in (getattr(family, overload) for overload in family.overloads()) if family else ():
        functional = twin if op._schema.is_mutable else op
        is_elementwise = torch.Tag.pointwise in functional.tags or functional.overloadpacket in _ELEMENTWISE
        if is_elementwise and _parameters(twin) == _parameters(op) and twin._schema.is_mutable != op._schema.is_mutable:
            return twin
    return None


def make_functional(program: Program) -> bool:
    """`y = x.relu_()` is `y = x.relu()` if `x` is a temporary that nothing reads afterwards except as `y`."""
    nodes = list(program.graph.nodes)
    if any(ops.reads_storage(node) or ops.changes_metadata(node) for node in nodes):
        return False
    changed = False
    position = {node: index for index, node in enumerate(nodes)}
    untouchable = under_mode_switch(program.graph).union(doubtful_shapes(program))
    for node in nodes:
        op = node.target
        if not isinstance(op, OpOverload) or not op._schema.is_mutable or is_kept(node) or node in untouchable:
            continue
        if _twin(op) is None or ops.is_random(node) or not is_last_use(node, operand(node), position):
            continue
        if any(map(has_data_dependent_size, node.all_input_nodes)):
            continue
        if has_type_of(program.fakes.infer(_twin(op), node.args, node.kwargs), node):
            node.target, changed = _twin(op), True
            marks.WAS_IN_PLACE.set(node, True)
    return changed


def reuse_temporaries(program: Program, *, everywhere: bool) -> None:
    """Write into a temporary that is not read again: where the original did, or wherever possible."""
    effects = Effects(program)
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    chosen = [
        node
        for node in position
        if (everywhere or marks.WAS_IN_PLACE.is_on(node)) and effects.is_stable(node)
        if isinstance(node.target, OpOverload) and _twin(node.target) and can_overwrite(node, operand(node), position)
        # Autograd refuses a write to a piece of a split, if an input requires grad.
        if not any(is_getitem(view) and ops.aliased_inputs(view) for view in ops.storage_of(operand(node)))
        # An output must not be a window onto a larger tensor.
        if node not in effects.returned or not ops.aliased_inputs(operand(node))
    ]
    for node in chosen:
        node.target = _twin(node.target)
        program.dialects = ["TRAINING"]  # the dialect of functional graphs admits no in-place op
