"""What is known about each value's dtype when the program runs.

Torch does not check the dtypes of a program's inputs, so the recorded dtype is only that of the example. A rewrite
must also be right for a caller who passes a uint8 image or int32 ids.
"""

from enum import IntEnum

import torch
from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.common.op_traits import Trait
from frostfold.graph.nodes import (
    ancestors,
    arguments,
    aten,
    dtype,
    fake,
    has,
    is_tensor,
    op_name,
    operand,
    packet,
    rank,
)
from frostfold.graph.program import Program

# The result's dtype is the promotion of those of their operands.
_PROMOTING = ops.named("add sub rsub mul div true_divide addcmul maximum minimum cat concat stack")
_DIVISIONS = ops.named("div true_divide")
# These give floats or raise.
_FLOATING = ops.named(
    "exp log sqrt rsqrt reciprocal sin cos tanh sigmoid erf gelu silu softmax log_softmax mean "
    "layer_norm rms_norm batch_norm group_norm scaled_dot_product_attention"
)


class Certainty(IntEnum):
    """How far the dtype at run time can be from the recorded one. Each level implies those below it."""

    UNKNOWN = 0
    FLOATING = 1
    #: The recorded floating-point dtype, or a wider one.
    AT_LEAST = 2
    SURE = 3


class SureDtypes:
    """Holds the values that have their recorded dtype whatever the caller passes.

    It takes the nodes in order. An assertion makes its operand sure from there on.
    """

    def __init__(self, program: Program) -> None:
        self._certainty = dict.fromkeys(program.weights, Certainty.SURE)

    def __contains__(self, node: Node) -> bool:
        return self.certainty(node) is Certainty.SURE

    def certainty(self, node: Node) -> Certainty:
        return self._certainty.get(node, Certainty.UNKNOWN)

    def add(self, node: Node) -> None:
        if packet(node) is aten._assert_tensor_metadata and arguments(node)["dtype"] is not None:
            self._certainty[operand(node)] = Certainty.SURE
        elif node.op == "call_function" and node not in self:
            self._certainty[node] = self._infer(node)

    def follows(self, node: Node, source: Node) -> bool:
        """Whether `node` is sure to have the dtype of its operand `source`, whichever that turns out to be."""
        if dtype(node) != dtype(source):
            return False
        if (node in self and source in self) or _takes_dtype_from(node) is source:
            return True
        others = [other for other in _tensor_operands(node) if other is not source]
        if not all(other in self for other in others) or not ops.is_elementwise(node):
            return False
        # Only an operand with dimensions can widen a float.
        can_widen = any(rank(other) > 0 or rank(source) == 0 for other in others)
        return self.certainty(source) >= (Certainty.AT_LEAST if can_widen else Certainty.FLOATING)

    def _infer(self, node: Node) -> Certainty:
        sources = _tensor_operands(node)
        if all(source in self for source in sources):
            return Certainty.SURE
        if not isinstance(node.target, OpOverload) or not is_tensor(node):
            return Certainty.UNKNOWN
        if has(node, Trait.CHECKED_DTYPE, Trait.COMPARISON) or isinstance(arguments(node).get("dtype"), torch.dtype):
            return Certainty.SURE
        if dtype(node) == torch.bool and all(is_tensor(source) and dtype(source) != torch.bool for source in sources):
            return Certainty.SURE
        if has(node, Trait.ONE_DTYPE):
            return max(map(self.certainty, sources))
        least = Certainty.FLOATING if packet(node) in _FLOATING else Certainty.UNKNOWN
        if (source := _takes_dtype_from(node)) is not None:
            return max(least, self.certainty(source))
        if packet(node) in _PROMOTING and dtype(node).is_floating_point:
            return self._promoted(node, sources)
        return least

    def _promoted(self, node: Node, sources: list[Node]) -> Certainty:
        floats = [source for source in sources if dtype(source).is_floating_point]
        floats = [source for source in floats if self.certainty(source) >= Certainty.FLOATING]
        for source in floats:
            if dtype(source) == dtype(node) and rank(source) > 0 and self.certainty(source) >= Certainty.AT_LEAST:
                return Certainty.AT_LEAST
        divides = packet(node) in _DIVISIONS and not arguments(node).get("rounding_mode")
        if floats or divides or any(isinstance(argument, float) for argument in node.args[:2]):
            return Certainty.FLOATING
        return Certainty.UNKNOWN


def is_checked_later(node: Node) -> bool:
    """Whether the value reaches a layer with its dtype unchanged, so that the program raises for any other."""
    reached = ancestors([node], lambda value: [user for user in value.users if _takes_dtype_from(user) is value])
    users = (user for value in reached for user in ops.readers(value))
    return any(has(user, Trait.ONE_DTYPE) for user in users)


def _tensor_operands(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(fake(source), (torch.Tensor, list, tuple))]


def _takes_dtype_from(node: Node) -> Node | None:
    """The one operand that decides the dtype of the result, if there is one."""
    if packet(node) is aten.type_as:
        return operand(node, 1)
    if has(node, Trait.DTYPE_OF_FIRST) and arguments(node).get("dtype") is None:
        return operand(node)
    is_in_place = op_name(node.target).endswith("_") and ops.written_inputs(node)[:1] == list(node.args[:1])
    return operand(node) if is_in_place and is_tensor(node) else None
