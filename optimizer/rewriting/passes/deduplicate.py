"""Constants that are equal bit for bit become one."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.common.grouping import duplicates
from frostfold.folding.evaluate import SMALL
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import byte_size, device_override, fake, is_tensor, restore_order
from frostfold.graph.program import Program
from frostfold.graph.tensors import bits, checksum, same_bits, ties
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.rewriter import Rewriter

NAME = "pool-constants"
_SAMPLE_BYTES = 256


def _merge(duplicate: Node, original: Node, journal: Journal) -> bool:
    if not journal.allows(NAME, duplicate):
        return False
    with journal.recording(NAME, duplicate, f"equal to {original.name}"):
        duplicate.replace_all_uses_with(original)
    return True


def pool_tied_weights(program: Program, journal: Journal) -> None:
    """Two names for the same memory. This comes first, so that rules see which weights are shared."""
    groups = ties(program.tensors)
    if not groups:
        return
    constants = Constants(program, Effects(program))
    for group in groups:
        tied = sorted((node for node in group if constants.is_final(node)), key=lambda node: not node.users)
        for duplicate in tied[1:]:
            if not duplicate.users or _merge(duplicate, tied[0], journal):
                program.remove_weight(duplicate)


def pool_equal_values(g: Rewriter) -> bool:
    """Compares weights, and folded values that are small. Leaves the graph in order.

    Shapes are compared first, then the two ends of each tensor. Only what is still alike is read in full.
    """
    program, constants = g.program, g.constants
    restore_order(program.graph)

    def is_candidate(node: Node) -> bool:
        if not constants.is_final(node) or not is_tensor(node) or all(user in constants for user in node.users):
            return False
        return fake(node).layout == torch.strided and (node.op == "placeholder" or byte_size(node) <= SMALL)

    def value(node: Node) -> Tensor:
        return program.tensors[node] if node.op == "placeholder" else g.evaluator.value(node)

    def type_of(node: Node) -> Hashable:
        return argument_key(fake(node)), device_override(node)

    def ends(node: Node) -> bytes:
        data = bits(value(node))
        return data[:_SAMPLE_BYTES].numpy().tobytes() + data[-_SAMPLE_BYTES:].numpy().tobytes()

    groups = [list(filter(is_candidate, program.graph.nodes))]
    for key in (type_of, ends, lambda node: checksum(value(node))):
        groups = [alike for group in groups for alike in duplicates(group, key)]
    # Graph order is dependency order, so no node is replaced by one that is computed from it.
    pairs = [(node, first) for first, *others in groups for node in others if same_bits(value(first), value(node))]
    merged = [node for node, first in pairs if _merge(node, first, g.journal)]
    for node in merged:
        g.erase_if_unused(node)
    return bool(merged)
