"""In-place ops on temporaries become functional for the rules, and in-place again afterwards."""

from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.dtypes import Certainty, SureDtypes
from frostfold.analysis.effects import Effects
from frostfold.analysis.liveness import can_overwrite, functional_twins, twin_of
from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph import marks
from frostfold.graph.nodes import aten, fake, inherit_origin, is_getitem, op_name, operand
from frostfold.graph.program import Program


def make_functional(program: Program) -> bool:
    """Returns whether any op changed."""
    twins = functional_twins(program)
    if not twins:
        return False
    dtypes, changed = SureDtypes(program), False
    for node in program.graph.nodes:
        dtypes.add(node)
        if node not in twins:
            continue
        # On a caller's integers, an in-place op may raise where the functional one gives floats.
        keeps_dtype = has_trait(op_name(twins[node]), Trait.DTYPE_OF_FIRST)
        if keeps_dtype or dtypes.certainty(operand(node)) >= Certainty.FLOATING:
            node.target, changed = twins[node], True
            marks.WAS_IN_PLACE.set(node, True)
    return changed


def reuse_temporaries(program: Program, *, everywhere: bool) -> None:
    """Write into a temporary that is not read again: where the original did, or wherever possible."""
    effects, dtypes = Effects(program), SureDtypes(program)
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    chosen, promoted = [], []
    for node in position:
        dtypes.add(node)
        was_in_place = marks.WAS_IN_PLACE.is_on(node)
        if not (everywhere or was_in_place) or not effects.is_stable(node):
            continue
        if not isinstance(node.target, OpOverload) or twin_of(node.target) is None:
            continue
        if _can_reuse_operand(node, effects, position):
            # An in-place op keeps the dtype of its first operand, where the functional one may promote it.
            if was_in_place or dtypes.follows(node, operand(node)):
                chosen.append(node)
        elif was_in_place and not dtypes.follows(node, operand(node)):
            promoted.append(node)
    for node in chosen:
        node.target = twin_of(node.target)
        program.dialects = ["TRAINING"]  # the dialect of functional graphs admits no in-place op
    for node in promoted:
        _cast_to_dtype_of_operand(node)


def _can_reuse_operand(node: Node, effects: Effects, position: dict[Node, int]) -> bool:
    target = operand(node)
    if not can_overwrite(node, target, position):
        return False
    # Autograd refuses a write to a piece of a split, if an input requires grad.
    if any(is_getitem(view) and ops.aliased_inputs(view) for view in ops.storage_of(target)):
        return False
    # An output must not be a window onto a larger tensor.
    return node not in effects.returned or not ops.aliased_inputs(target)


def _cast_to_dtype_of_operand(node: Node) -> None:
    """For an op that was in place and cannot be again."""
    with node.graph.inserting_after(node):
        cast = node.graph.call_function(aten.type_as.default, (node, operand(node)))
    cast.meta["val"] = fake(node)
    inherit_origin(cast, node)
    node.replace_all_uses_with(cast, lambda user: user is not cast)
