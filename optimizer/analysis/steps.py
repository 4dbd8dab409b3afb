"""Finds a floor, an integer cast, a comparison or the like directly after a value.

Such an op turns a change in the last bit into a whole step, and programs do land exactly on the steps: 0.3 / 0.1 is
3, while 0.3 * (1 / 0.1) need not be. A choice among values, such as `argmax`, has no such fixed steps.
"""

import math

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants
from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph.nodes import arguments, aten, dtype, has, is_getitem, is_tensor, op_name, packet

# These hand on the values of an operand, or some of them.
_SELECTING = ops.named(
    "clone contiguous cat concat stack index index_select gather flip roll repeat pad constant_pad_nd where "
    "masked_fill neg abs relu relu6 hardtanh clamp clip clamp_min clamp_max maximum minimum amax amin"
)
_SUMS = ops.named("add sub rsub")
_SCALINGS = ops.named("mul div true_divide")
_FARTHEST = 12


def step_after(value: Node, constants: Constants) -> Node | None:
    """A step that `value` reaches through views, clamps, arithmetic with constants and at most one other sum."""
    if not is_tensor(value) or not dtype(value).is_floating_point:
        return None
    frontier = {value: False}  # with whether the way there leads through a sum with another value
    for _ in range(_FARTHEST):
        reached: dict[Node, bool] = {}
        for node, is_past_sum in frontier.items():
            for reader in ops.readers(node):
                if _is_step(reader):
                    return reader
                op = _functional(reader)
                others = (other for other in reader.all_input_nodes if other is not node and is_tensor(other))
                is_affine = (op in _SUMS or op in _SCALINGS) and all(other in constants for other in others)
                only_moves = is_getitem(reader) or has(reader, Trait.VIEW, Trait.RESHAPE, Trait.CAST)
                if is_affine or only_moves or op in _SELECTING:
                    reached[reader] = is_past_sum
                elif op in _SUMS and not is_past_sum:
                    reached.setdefault(reader, True)
        frontier = reached
    return None


def _functional_name(node: Node) -> str:
    return op_name(node.target).removesuffix("_")


def _functional(node: Node) -> object:
    """The op, or for an in-place op its functional form."""
    namespace, _, name = _functional_name(node).partition(".")
    return getattr(aten, name, None) if namespace == "aten" and not name.endswith("_") else packet(node)


def _is_step(reader: Node) -> bool:
    name = _functional_name(reader)
    if has_trait(name, Trait.COMPARISON):
        # No rounding makes a value infinite.
        return not any(isinstance(argument, float) and math.isinf(argument) for argument in reader.args)
    if has(reader, Trait.CAST) or name == "aten.copy":
        return not (dtype(reader).is_floating_point or dtype(reader).is_complex)
    return has_trait(name, Trait.STEP) or (name == "aten.div" and bool(arguments(reader).get("rounding_mode")))
