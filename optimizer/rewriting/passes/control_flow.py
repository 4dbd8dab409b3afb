"""Takes the one branch of a `cond` on a constant, and lifts constants out of branches and loop bodies."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import GraphModule, Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects, has_data_dependent_size, is_kept
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.partition import free_base
from frostfold.graph import marks
from frostfold.graph.nodes import (
    add_placeholder,
    ancestors,
    fake,
    is_tensor,
    operand,
    placeholders,
    results,
    subgraph,
    subgraphs,
)
from frostfold.graph.program import Program
from frostfold.graph.subgraphs import can_inline, inline
from frostfold.rewriting.journal import Journal

BRANCH, LIFT = "constant-branch", "lift-constants"
_COND = torch.ops.higher_order.cond
# The position of the list of operands that stay the same throughout. They are the last inputs of each body.
_INVARIANTS = {"cond": 3, "while_loop": 3, "map_impl": 2, "scan": 3}


def _is_control_flow(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _INVARIANTS


def _calls(program: Program) -> list[Node]:
    return [node for node in program.graph.nodes if _is_control_flow(node) and not is_kept(node)]


def take_constant_branches(program: Program, journal: Journal, evaluator: Evaluator) -> bool:
    calls = [call for call in _calls(program) if call.target is _COND and not has_data_dependent_size(call)]
    if not calls:
        return False
    constants = Constants(program, Effects(program))
    changed = False
    for call in calls:
        predicate: Any = call.args[0]
        if isinstance(predicate, Node):
            if not constants.is_final(predicate) or not is_tensor(predicate):
                continue
            predicate = evaluator.value(predicate)
        branch = subgraph(operand(call, 1 if predicate else 2))
        if can_inline(call, branch) and journal.allows(BRANCH, call):
            with journal.recording(BRANCH, call):
                inline(call, branch, call.args[3])  # type: ignore[arg-type]
            changed = True
    return changed


def lift_constants(program: Program, journal: Journal) -> None:
    calls = _calls(program)
    if not calls:
        return
    constants = Constants(program, Effects(program))
    for call in calls:
        for body in subgraphs(call):
            _lift(program, call, body, constants, journal)


def _operands(call: Node) -> tuple[int, list[Any]]:
    position = _INVARIANTS[call.target.name()]  # type: ignore[union-attr]
    return position, list(call.args[position])  # type: ignore[arg-type]


def _trailing_inputs(body: GraphModule, count: int) -> list[Node]:
    inputs = placeholders(body.graph)
    return inputs[len(inputs) - count :]


def _as_program(parent: Program, body: GraphModule, constant_inputs: set[Node]) -> Program:
    """The body as a program of its own, whose weights are `constant_inputs`, for the analyses to read."""
    inputs = {
        node: InputSpec(
            InputKind.PARAMETER if node in constant_inputs else InputKind.USER_INPUT, TensorArgument(""), ""
        )
        for node in placeholders(body.graph)
    }
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None) for _ in results(body.graph)]
    return replace(parent, module=body, inputs=inputs, outputs=outputs, tensors={})


def _lift(program: Program, call: Node, body: GraphModule, constants: Constants, journal: Journal) -> None:
    _, operands = _operands(call)
    outer = dict(zip(_trailing_inputs(body, len(operands)), operands, strict=True))
    fixed = {inner for inner, source in outer.items() if is_tensor(source) and source in constants}
    scope = _as_program(program, body, fixed)
    lift_constants(scope, journal)
    for node in filter(ops.may_fail_on_values, body.graph.nodes):
        marks.KEPT.set(node, True)  # the branch may be there to keep it from running
    inside = Constants(scope, Effects(scope))
    read = (source for node in body.graph.nodes if node not in inside for source in node.all_input_nodes)
    bases = dict.fromkeys(free_base(source) for source in read if source in inside)
    lifted = [base for base in bases if base.op == "call_function" and is_tensor(base)]
    if lifted and journal.allows(LIFT, call):
        with journal.recording(LIFT, call):
            _move_out(call, body, lifted, outer, constants)


def _move_out(call: Node, body: GraphModule, lifted: list[Node], outer: dict[Node, Any], constants: Constants) -> None:
    """Compute `lifted` before the call, and pass them in. `outer` has what the call passes for each input of `body`."""
    position, operands = _operands(call)
    moved = [node for node in ancestors(lifted) if node not in outer]
    with call.graph.inserting_before(call):
        for node in moved:
            outer[node] = call.graph.node_copy(node, outer.__getitem__)
            constants.add(outer[node])
    for node in lifted:
        operands.append(outer[node])
        for sibling in subgraphs(call):
            added = _append_input(sibling, node)
            if sibling is body:
                node.replace_all_uses_with(added)
    for node in reversed(moved):
        if not node.users:
            body.graph.erase_node(node)
    call.update_arg(position, operands)
    drop_operands(call, lambda source: is_tensor(source) and source in constants)


def _append_input(body: GraphModule, like: Node) -> Node:
    first_op = next(node for node in body.graph.nodes if node.op != "placeholder")
    return add_placeholder(f"lifted_{like.name}", fake(like), before=first_op)


def drop_operands(call: Node, is_droppable: Callable[[Any], bool]) -> None:
    """Stop passing the droppable operands that no body reads, so that the weights behind them can go."""
    if not _is_control_flow(call):
        return
    position, operands = _operands(call)
    columns = list(zip(*(_trailing_inputs(body, len(operands)) for body in subgraphs(call)), strict=True))
    for index in reversed(range(len(operands))):
        if is_droppable(operands[index]) and not any(node.users for node in columns[index]):
            del operands[index]
            for node in columns[index]:
                node.graph.erase_node(node)
    call.update_arg(position, operands)
