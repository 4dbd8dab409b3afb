"""How rules edit a graph. They look through the rewriter and build with it; it checks and commits what they return."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import layouts, ops
from frostfold.analysis.constants import Constants
from frostfold.analysis.dtypes import SureDtypes
from frostfold.analysis.effects import Effects
from frostfold.common.errors import first_line
from frostfold.common.sizes import format_size
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.partition import weight_costs
from frostfold.graph import marks
from frostfold.graph.fakes import CANNOT_INFER
from frostfold.graph.nodes import (
    ancestors,
    arguments,
    aten,
    byte_size,
    dtype,
    fake,
    inherit_origin,
    is_getitem,
    is_tensor,
    packet,
    restore_order,
    shape,
)
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.report.advice import NO_CURE
from frostfold.rewriting import safety
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.layout_keeper import LayoutKeeper
from frostfold.rewriting.rule import Refusal, Rule

#: The rule that keeps a reader of a shape or dtype from standing in the way of others.
SHAPE_ONLY = "shape-only"
_RESHAPE_FOR = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


class Rewriter:
    """Holds a program's analyses, and keeps them true while rules are applied to it, one at a time.

    The nodes that a rule builds are staged next to its root, and are dropped unless its replacement passes the checks
    in `safety`. Stable nodes are free to move, so the order of the graph is put right only at the end.
    """

    def __init__(self, program: Program, journal: Journal, evaluator: Evaluator, byte_limit: int, exact: bool) -> None:
        self.program, self.journal, self.exact = program, journal, exact
        #: A place for a rule to index the graph. Entries may name nodes that are gone.
        self.index: dict[Hashable, Node] = {}
        self.evaluator = evaluator
        #: Holds large values on their way to `add_weight`.
        self.scratch = Scratch()
        self._costs, weight_bytes = weight_costs(program)
        self._room = max(byte_limit - weight_bytes, 0)
        self._root: Node = program.graph.output_node()
        self._staged: dict[Node, None] = {}
        self._limits: dict[Node, tuple[float, str]] = {}
        self._stand_ins: dict[Node, Node] = {}
        self._analyze()

    def _analyze(self) -> None:
        program = self.program
        self.effects = Effects(program)
        self.constants = Constants(program, self.effects)
        self.sure_dtypes = SureDtypes(program)
        #: The inputs from which a dynamic size can be read at any point.
        self.steady_inputs = list(filter(is_tensor, program.user_inputs))
        if any(map(ops.changes_metadata, program.graph.nodes)):
            self.steady_inputs = [node for node in self.steady_inputs if node not in self.effects.volatile]
        self._layouts = LayoutKeeper(self.effects, program.fakes, self.call)
        for node in program.graph.nodes:
            self.sure_dtypes.add(node)
            # `view` is `reshape` that fails on some strides, and rewrites change strides.
            if node.target in _RESHAPE_FOR and self.effects.is_stable(node):
                node.target, node.args, node.kwargs = _RESHAPE_FOR[node.target], tuple(arguments(node).values()), {}
        self.review_layouts()

    def review_layouts(self) -> None:
        """Find out again where layouts matter. In between, rewrites only add to that."""

        def followers(node: Node) -> list[Node]:
            return [user for user in node.users if not layouts.ignores_input_layout(user)]

        #: Whether no node could tell if an explicit layout were lost on inputs with unusual strides.
        self.layouts_are_free = not any(map(self.effects.needs_strides, self.program.graph.nodes))
        #: Values whose strides follow those of an input, which the caller is free to choose.
        self.callers_layouts = set(ancestors(self.program.user_inputs, followers))

    # Looking

    def op(self, node: Any) -> Any:
        """The op of a stable node, without its overload; None for anything that a rule must not look into."""
        return packet(node) if isinstance(node, Node) and self.effects.is_stable(node) else None

    def private_op(self, node: Any) -> Any:
        """The same, but also None if more than one node reads the result."""
        return self.op(node) if isinstance(node, Node) and len(node.users) == 1 else None

    def readers(self, node: Node) -> list[Node]:
        """The users that read the node's elements. A rule that removes the node gives the others a `stand_in`."""
        return list(node.users) if SHAPE_ONLY in self.journal.skipped else ops.readers(node)

    def is_constant(self, argument: Any) -> bool:
        return argument in self.constants if isinstance(argument, Node) else True

    def value(self, node: Node) -> torch.Tensor | None:
        """A constant's value, to decide by. None if it varies, or comes from weights that may be replaced later."""
        return self.evaluator.value(node) if self.constants.is_final(node) else None

    def require_within(self, node: Node, limit: float, reason: str, cure: str = NO_CURE) -> None:
        """Refuse the rewrite if a constant holds a NaN or a magnitude above `limit`.

        Where weights may be replaced, the constant graph checks this again each time that it runs.
        """
        if 0 not in shape(node):
            for low, high in map(torch.aminmax, self.evaluator.blocks(node)):
                if not -limit <= float(low) <= float(high) <= limit:
                    raise Refusal(reason, cure)
            self._limits[node] = (limit, reason)

    def scalar(self, argument: Any) -> float | None:
        """The value of a real number, whether it is a literal or a constant tensor of no dimensions."""
        if not isinstance(argument, Node):
            return float(argument) if isinstance(argument, (int, float)) else None
        is_number = is_tensor(argument) and not shape(argument) and not dtype(argument).is_complex
        value = self.value(argument) if is_number else None
        return None if value is None else float(value)

    # Building

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Add a node. It stays only if the rule's replacement is accepted and needs it."""
        try:
            value = self.program.fakes.infer(op, args, kwargs)
        except CANNOT_INFER as error:
            raise Refusal(f"torch cannot infer the result of {op}: {first_line(error)}", NO_CURE) from error
        with self.program.graph.inserting_before(self._root):
            node = self.program.graph.call_function(op, args, kwargs)
        node.meta["val"] = value
        inherit_origin(node, self._root)
        self.constants.add(node)
        self.sure_dtypes.add(node)
        if not self.callers_layouts.isdisjoint(node.all_input_nodes) and not layouts.ignores_input_layout(node):
            self.callers_layouts.add(node)
        self._staged[node] = None
        return node

    def add_weight(self, name: str, tensor: torch.Tensor) -> Node:
        """Add a value that no op could compute from the weights, such as one from calibration. It stays as nodes do."""
        node = self.program.add_tensor(name, tensor.contiguous())
        self.constants.add(node)
        self.sure_dtypes.add(node)
        self._costs[node] = byte_size(node)
        self._staged[node] = None
        return node

    def call_by_name(self, op: Any, given: dict[str, Any]) -> Node:
        """Like `call`, with arguments as `arguments()` gives them."""
        schema = op._schema.arguments
        positional = [parameter for parameter in schema if not parameter.kwarg_only]
        while _is_default(positional[-1], given.get(positional[-1].name)):
            positional.pop()
        args = [given.get(parameter.name, parameter.default_value) for parameter in positional]
        keywords = (parameter for parameter in schema if parameter.kwarg_only and parameter.name in given)
        kwargs = {each.name: given[each.name] for each in keywords if given[each.name] != each.default_value}
        return self.call(op, *args, **kwargs)

    def stand_in(self, old: Node, new: Node) -> None:
        """If the rewrite is made, whatever reads only the shape, dtype or layout of `old` reads that of `new`."""
        self._stand_ins[old] = new

    # Committing

    def attempt(self, rule: Rule, root: Node) -> list[Node] | None:
        """Apply one rule at one node. If that changes the graph, returns the nodes that deserve another look."""
        self._root, self._staged, self._limits, self._stand_ins = root, {}, {}, {}
        try:
            proposal = rule.apply(self, root)
            if proposal is not None:
                replacements = {root: proposal} if isinstance(proposal, Node) else proposal
                growth = self._check(rule, replacements)
                if self.journal.allows(rule.name, root):
                    self._room -= growth
                    with self.journal.recording(rule.name, root, built=self._staged):
                        return self._commit(replacements)
        except Refusal as refusal:
            self.journal.refuse(rule.name, root, refusal)
        self._discard(keep=set())
        return None

    def _discard(self, keep: set[Node]) -> None:
        for node in reversed([node for node in self._staged if node not in keep]):
            (self.program.remove_weight if node.op == "placeholder" else self.program.graph.erase_node)(node)
            del self._staged[node]

    @contextmanager
    def borrowing(self, size: int) -> Iterator[None]:
        """Room for rewrites that free a shared weight only once the last of its readers is replaced."""
        self._room += size
        yield
        self._room = max(self._room - size, 0)

    def fits(self, replacement: Node) -> bool:
        """Whether the weights could afford this replacement of the root. Drops all else that has been built."""
        return self._growth({self._root: replacement}) <= self._room

    def _growth(self, replacements: dict[Node, Node]) -> int:
        needed = ancestors(replacements.values(), lambda node: node.all_input_nodes if node in self._staged else [])
        self._discard(keep=set(needed))
        return safety.growth(replacements.keys(), self._staged, self.constants, self._costs)

    def _check(self, rule: Rule, replacements: dict[Node, Node]) -> int:
        growth = self._growth(replacements)
        for old, new in replacements.items():
            safety.require_same_type(old, new)
            safety.require_same_sharing(old, new, self.effects.returned, self.constants, alone=len(replacements) == 1)
            if not rule.exact:
                safety.require_no_step_after(old, self.constants)
            if self.exact and not layouts.has_same_layout(fake(old), fake(new)):
                raise Refusal("other strides could change the rounding of later ops", "Drop --exact.")
        if growth > self._room:
            raise Refusal(f"the weights would grow by {format_size(growth)}, past --max-growth", "Raise --max-growth.")
        return growth

    def _commit(self, replacements: dict[Node, Node]) -> list[Node]:
        for node in safety.new_constants(self._staged, self.constants):
            marks.MUST_STORE.set(node, True)
        for node, limit in self._limits.items():
            if not node._erased:
                marks.MAGNITUDE_BOUND.set(node, min(limit, marks.MAGNITUDE_BOUND.get(node) or limit))
        for old, new in self._stand_ins.items():
            for user in [user for user in old.users if ops.reads_only_metadata(user, old)]:
                user.replace_input_with(old, new)
        touched = list(self._staged)
        for old, new in replacements.items():
            users = [user for user in old.users if user not in self._staged]
            for user in users:
                user.replace_input_with(old, new)
            if bound := marks.MAGNITUDE_BOUND.get(new) or marks.MAGNITUDE_BOUND.get(old):
                marks.MAGNITUDE_BOUND.set(new, bound)
            touched += users
            if old in self.effects.returned:
                self.effects.returned.update(ops.storage_of(new))
            if new in self.constants and old not in self.constants:
                self._spread_constness(users)
        for old, new in replacements.items():
            self._layouts.spread(new, fake(old), [user for user in touched if user not in self._staged])
        for old in replacements:
            self.erase_if_unused(old)
        return touched

    def erase_dead_code(self, name: str) -> None:
        """Remove the ops that nothing reads, as the rule `name`."""
        held_others_back = False
        for node in reversed(self.program.graph.nodes):
            if node.users or not self.effects.is_removable(node):
                continue
            if is_getitem(node):
                self.program.graph.erase_node(node)
            elif self.journal.allows(name, node):
                held_others_back |= not self.effects.is_stable(node)
                with self.journal.recording(name, node):
                    self.program.graph.erase_node(node)
        if held_others_back:
            restore_order(self.program.graph)
            self._analyze()

    def erase_if_unused(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if not node._erased and not node.users and self.effects.is_removable(node):
                pending += node.all_input_nodes
                self.program.graph.erase_node(node)

    def _spread_constness(self, users: list[Node]) -> None:
        pending = list(users)
        while pending:
            node = pending.pop()
            if node not in self.constants:
                self.constants.add(node)
                if node in self.constants:
                    pending += node.users


def _is_default(parameter: Any, value: Any) -> bool:
    return bool(parameter.has_default_value() and value in (None, parameter.default_value))
