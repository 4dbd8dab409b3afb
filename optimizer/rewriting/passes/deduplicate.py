"""Constants that are equal bit for bit become one."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.folding.evaluate import SMALL
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import byte_size, device_override, fake, is_tensor, restore_order
from frostfold.graph.program import Program
from frostfold.graph.tensors import compact, raw_bytes
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.rewriter import Rewriter

NAME = "pool-constants"
_SAMPLE_BYTES = 256


def _grouped(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> list[list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return [group for group in groups.values() if len(group) > 1]


def _merge(duplicate: Node, original: Node, journal: Journal) -> bool:
    admitted = journal.admit(NAME, duplicate, f"equal to {original.name}")
    if admitted:
        duplicate.replace_all_uses_with(original)
    return admitted


def pool_tied_weights(program: Program, journal: Journal) -> None:
    """Two names for the same memory. This comes first, so that rules see which weights are shared."""
    groups = _grouped(
        program.tensors, lambda node: (program.tensors[node].data_ptr(), argument_key(program.tensors[node]))
    )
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

    def bits(node: Node) -> Tensor:
        value: Any = program.tensors[node] if node.op == "placeholder" else g.value(node)
        return raw_bytes(compact(value))

    def ends(node: Node) -> bytes:
        data = bits(node)
        return data[:_SAMPLE_BYTES].numpy().tobytes() + data[-_SAMPLE_BYTES:].numpy().tobytes()

    def checksum(node: Node) -> int:
        return zlib.crc32(bits(node).numpy().data)

    merged = []
    for shaped_alike in _grouped(
        filter(is_candidate, program.graph.nodes), lambda node: (argument_key(fake(node)), device_override(node))
    ):
        for alike in (group for ends_alike in _grouped(shaped_alike, ends) for group in _grouped(ends_alike, checksum)):
            distinct: list[Node] = []
            # Graph order is dependency order, so no node is replaced by one that is computed from it.
            for node in alike:
                twin = next((other for other in distinct if torch.equal(bits(other), bits(node))), None)
                if twin is None:
                    distinct.append(node)
                elif _merge(node, twin, g.journal):
                    merged.append(node)
    for node in merged:
        g.erase_if_unused(node)
    return bool(merged)
