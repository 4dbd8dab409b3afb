"""Removes ops that return their own input, and checks that cannot fail. Safe even on values that are written."""

from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.dtypes import SureDtypes
from frostfold.analysis.effects import is_kept, under_mode_switch
from frostfold.analysis.shapes import doubtful_shapes
from frostfold.graph.nodes import (
    arguments,
    aten,
    device_override,
    expression,
    fake,
    is_tensor,
    operand,
    packet,
    results,
    shape,
)
from frostfold.graph.program import Program
from frostfold.rewriting.journal import Journal

DROPOUT, IDENTITY, ASSERT = "eval-dropout", "no-op", "true-assert"
_RELABELS = ops.named("alias detach detach_")
_RANGE_CHECKS = ops.named("sym_constrain_range sym_constrain_range_for_size")


def remove_identities(program: Program, journal: Journal) -> None:
    graph = program.graph
    untouchable, doubtful = under_mode_switch(graph), set(doubtful_shapes(program))
    metadata_is_fixed = not any(map(ops.changes_metadata, graph.nodes))
    sure = SureDtypes(program)
    sizes = {
        size: (node, dim)
        for node in reversed(program.user_inputs)
        if is_tensor(node) and metadata_is_fixed
        for dim, size in enumerate(shape(node))
    }
    for node in list(graph.nodes):
        if node.op != "call_function" or node in untouchable:
            continue
        was_sure = bool(node.all_input_nodes) and node.all_input_nodes[0] in sure
        sure.add(node)
        if is_kept(node):
            continue
        if node.target is aten.sym_size.int and expression(fake(node)) in sizes and node not in doubtful:
            # Reading a size from an intermediate value would keep that value alive.
            node.args, node.kwargs = sizes[expression(fake(node))], {}
        elif packet(node) is aten._assert_tensor_metadata:
            if was_sure and _holds(node):
                _erase(node, ASSERT, journal)
        elif packet(node) is aten._assert_scalar:
            if _is_always_true(node.args[0]):
                _erase(node, ASSERT, journal)
        elif packet(node) in _RANGE_CHECKS:
            if not node.all_input_nodes and _is_in_range(arguments(node)):
                _erase(node, ASSERT, journal)
        elif packet(node) in ops.DROPOUTS and not ops.is_random(node):
            _bypass(node, DROPOUT, journal)
        elif (packet(node) in _RELABELS and metadata_is_fixed) or _is_idle_cast(node, sure):
            _bypass(node, IDENTITY, journal)


def _erase(node: Node, name: str, journal: Journal) -> None:
    if not node.users and journal.allows(name, node):
        with journal.recording(name, node):
            node.graph.erase_node(node)


def _bypass(node: Node, name: str, journal: Journal) -> None:
    source = operand(node)
    # The signature tells outputs apart by their nodes.
    merges_outputs = node.graph.output_node() in node.users and (
        source.op == "placeholder" or source in results(node.graph)
    )
    if not merges_outputs and journal.allows(name, node):
        with journal.recording(name, node):
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)


def _is_always_true(condition: Any) -> bool:
    value = expression(fake(condition)) if isinstance(condition, Node) else condition
    return bool(value == True)  # noqa: E712 (sympy's own true is no bool, and an open condition has no truth value)


def _is_in_range(given: dict[str, Any]) -> bool:
    size, low, high = given["size"], given["min"] or 0, given["max"]
    return bool(low <= size and (high is None or size <= high))


def _holds(check: Node) -> bool:
    claims, value = arguments(check), fake(operand(check))
    facts = {"dtype": value.dtype, "device": value.device, "layout": value.layout, "size": None, "stride": None}
    return all(claims.get(name) in (None, fact) for name, fact in facts.items())


def _is_idle_cast(node: Node, sure: SureDtypes) -> bool:
    if packet(node) not in (aten.to, aten.type_as) or not all(source in sure for source in node.all_input_nodes):
        return False
    given, before, after = arguments(node), fake(operand(node)), fake(node)
    keeps_memory = not given.get("copy") and given.get("memory_format") in (None, torch.preserve_format)
    return (
        keeps_memory
        and device_override(node) == device_override(operand(node))
        and (before.dtype, before.device, before.layout) == (after.dtype, after.device, after.layout)
    )
