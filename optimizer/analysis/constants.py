"""Which nodes have the same value on every call, and for each of the others, why not."""

from enum import StrEnum

import torch
from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects, has_data_dependent_size, is_kept
from frostfold.graph.nodes import SYMBOLIC_SCALARS, aten, dtype, fake, is_getitem, is_tensor, operand, rank, symbols
from frostfold.graph.program import Program

_UNPACKING = ops.named("bitwise_right_shift __rshift__ bitwise_left_shift __lshift__ bitwise_and __and__")


class Reason(StrEnum):
    """Why a node is not folded. Reports show the values, and `report.advice` explains each."""

    INPUT = "input"
    MUTATED = "mutated"
    STORAGE_READ = "storage read"
    RETURNED = "returned"
    RANDOM = "random"
    SYMBOLIC = "symbolic shape"
    DATA_DEPENDENT = "data-dependent size"
    QUANTIZED = "quantized weight"
    KEPT = "kept"
    UNKNOWN_OP = "unknown op"
    TOO_LARGE = "too large"
    SPARSE = "sparse"
    VIEW = "view"


class Constants:
    """Holds the nodes that have the same value on every call, and a reason for each of the others.

    It looks at names and fake tensors only, never at a weight's values.
    """

    def __init__(self, program: Program, effects: Effects) -> None:
        self._program, self._effects = program, effects
        self.reasons: dict[Node, Reason | None] = {}
        self._from_weights: set[Node] = set()
        self._changeable: set[Node] = set()
        for node in program.graph.nodes:
            self.add(node)

    def __contains__(self, node: Node) -> bool:
        return self.reasons[node] is None

    def add(self, node: Node) -> None:
        if self._program.is_weight(node) or not self._from_weights.isdisjoint(node.all_input_nodes):
            self._from_weights.add(node)
        is_replaceable = self._program.weights_may_change and self._program.is_in_state_dict(node)
        if is_replaceable or not self._changeable.isdisjoint(node.all_input_nodes):
            self._changeable.add(node)
        self.reasons[node] = self._value_blocker(node) or self._storage_blocker(node)

    def is_final(self, node: Node) -> bool:
        """Whether the node is constant, and will have this same value whichever checkpoint is used."""
        return node in self.reasons and node in self and node not in self._changeable

    def lacks_only_a_size(self, node: Node) -> bool:
        """Whether the node would be final if its inputs were, and if its size were known."""
        if self.reasons[node] is not Reason.DATA_DEPENDENT or node in self._changeable:
            return False
        return not (self._is_unknown(node) or node in self._effects.volatile or self._dequantizes(node))

    def starts_constant(self, node: Node) -> bool:
        """Whether the node allocates the same value on every call, for the program or its caller to change."""
        return (
            self.reasons[node] in (Reason.MUTATED, Reason.STORAGE_READ, Reason.RETURNED)
            and node.op == "call_function"
            and self._value_blocker(node) is None
            and not ops.aliased_inputs(node)
        )

    def _storage_blocker(self, node: Node) -> Reason | None:
        effects = self._effects
        if node not in effects.volatile:
            return Reason.RETURNED if node in effects.returned else None
        if node in effects.written:
            return Reason.MUTATED
        return Reason.RETURNED if node in effects.exposed else Reason.STORAGE_READ

    def _is_unknown(self, node: Node) -> bool:
        return node.op == "get_attr" or ops.is_opaque(node) or ops.is_check(node) or node in self._effects.under_mode

    def _value_blocker(self, node: Node) -> Reason | None:
        if is_kept(node):
            return Reason.KEPT
        if node.op == "placeholder":
            return None if self._program.is_weight(node) else Reason.INPUT
        inherited = [reason for source in node.all_input_nodes if (reason := self.reasons[source])]
        if node.op == "output":
            return Reason.INPUT
        if isinstance(fake(node), SYMBOLIC_SCALARS) and symbols(fake(node)) and not has_data_dependent_size(node):
            return Reason.SYMBOLIC  # a size of an input, which says nothing about its values
        if Reason.INPUT in inherited:
            return Reason.INPUT
        if ops.is_random(node):
            return Reason.RANDOM
        if inherited:
            return inherited[0]
        if self._is_unknown(node):
            return Reason.UNKNOWN_OP
        if has_data_dependent_size(node):
            return Reason.DATA_DEPENDENT
        if symbols(fake(node)):
            return Reason.SYMBOLIC
        return Reason.QUANTIZED if self._dequantizes(node) else None

    def _dequantizes(self, node: Node) -> bool:
        if not is_tensor(node) or is_getitem(node) or not isinstance(node.target, OpOverload):
            return False
        if "dequantize" in node.target.name():
            return True
        stored = [source for source in node.all_input_nodes if is_tensor(source) and source in self._from_weights]
        if node.target.overloadpacket in _UNPACKING:
            return dtype(node) != torch.bool and operand(node) in stored and rank(node) > 1
        if stored and _readies_decoding(node):
            return True
        if dtype(node).is_floating_point and any(dtype(source) == torch.int16 for source in stored):
            return True
        low_bit = (dtype(source).itemsize == 1 and dtype(source) != torch.bool for source in stored)
        return dtype(node).itemsize > 1 and any(low_bit)


def _readies_decoding(node: Node) -> bool:
    """Whether it cuts stored integers into groups, or widens their scales. The engine looks for both as they are."""

    def takes_integers(user: Node) -> bool:
        is_arithmetic = user.target in (aten.mul.Tensor, aten.sub.Tensor) and is_tensor(user.args[0])
        return is_arithmetic and dtype(operand(user)) in (torch.int8, torch.int16)

    def decodes(user: Node) -> bool:
        """The integers may first have had their zeros subtracted."""
        return takes_integers(user) or (user.target is aten.mul.Tensor and takes_integers(user.all_input_nodes[0]))

    if node.target is aten._to_copy.default:
        is_step = dtype(node) == torch.float32 and dtype(operand(node)) in (torch.bfloat16, torch.float16)
    else:
        is_step = node.target in (aten.reshape.default, aten.view.default) and dtype(node) == torch.int8
    return is_step and any(map(decodes, node.users))
