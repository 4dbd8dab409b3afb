"""The one way to edit a graph. Rules look through it and build with it; it checks and commits what they return."""

from collections.abc import Hashable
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
from frostfold.graph.nodes import ancestors, aten, dtype, fake, inherit_origin, is_getitem, is_tensor, packet, shape
from frostfold.graph.program import Program
from frostfold.rewriting import safety
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.rule import Refusal, Rule


class Rewriter:
    """New nodes go in next to the root. Stable nodes are free to move, so the order is put right only at the end."""

    def __init__(self, program: Program, journal: Journal, evaluator: Evaluator, byte_limit: int, exact: bool) -> None:
        self.program, self.journal, self.exact = program, journal, exact
        self.effects = Effects(program)
        self.constants = Constants(program, self.effects)
        self.sure_dtypes = SureDtypes(program)
        #: Whether no node could tell if an explicit layout were lost on inputs with unusual strides.
        self.layouts_are_free = not any(map(self.effects.needs_strides, program.graph.nodes))
        #: A place for a rule to index the graph. Entries may name nodes that are gone.
        self.index: dict[Hashable, Node] = {}
        self._evaluator = evaluator
        self._costs, weight_bytes = weight_costs(program)
        self._room = max(byte_limit - weight_bytes, 0)
        self._root: Node = program.graph.output_node()
        self._staged: dict[Node, None] = {}
        self._limits: dict[Node, tuple[float, str]] = {}
        #: Values whose strides follow those of an input, which the caller is free to choose.
        self.callers_layouts = set(program.user_inputs)
        self.steady_inputs = [
            node for node in program.user_inputs if is_tensor(node) and node not in self.effects.volatile
        ]
        self._doubted: set[Node] = set()
        for node in program.graph.nodes:
            self._note(node)
            # `view` is `reshape` that fails on some strides, and rewrites change strides.
            if node.target in (aten.view.default, aten._unsafe_view.default) and self.effects.is_stable(node):
                node.target, node.args, node.kwargs = aten.reshape.default, (*node.args, *node.kwargs.values()), {}

    def _note(self, node: Node) -> None:
        self.sure_dtypes.add(node)
        if not self.callers_layouts.isdisjoint(node.all_input_nodes) and not layouts.ignores_input_layout(node):
            self.callers_layouts.add(node)

    # Looking

    def op(self, node: Any) -> Any:
        """The op of a stable node, without its overload; None for anything that a rule must not look into."""
        return packet(node) if isinstance(node, Node) and self.effects.is_stable(node) else None

    def private_op(self, node: Any) -> Any:
        """The same, but also None if more than one node reads the result."""
        return self.op(node) if isinstance(node, Node) and len(node.users) == 1 else None

    def is_constant(self, argument: Any) -> bool:
        return argument in self.constants if isinstance(argument, Node) else True

    def value(self, node: Node) -> torch.Tensor | None:
        """A constant's value, to decide by. None if it varies, or comes from weights that may be replaced later."""
        return self._evaluator.value(node) if self.constants.is_final(node) else None

    def require_within(self, node: Node, limit: float, reason: str) -> None:
        """Refuse the rewrite if a constant holds a NaN or a magnitude above `limit`.

        Where weights may be replaced, the constant graph checks this again each time that it runs.
        """
        if 0 not in shape(node):
            for low, high in map(torch.aminmax, self._evaluator.blocks(node)):
                if not -limit <= float(low) <= float(high) <= limit:
                    raise Refusal(reason)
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
            raise Refusal(f"torch cannot infer the result of {op}: {first_line(error)}") from error
        with self.program.graph.inserting_before(self._root):
            node = self.program.graph.call_function(op, args, kwargs)
        node.meta["val"] = value
        inherit_origin(node, self._root)
        self.constants.add(node)
        self._note(node)
        self._staged[node] = None
        return node

    def call_by_name(self, op: Any, given: dict[str, Any]) -> Node:
        """Like `call`, with arguments as `arguments()` gives them."""
        schema = op._schema.arguments
        positional = [parameter for parameter in schema if not parameter.kwarg_only]
        while positional[-1].has_default_value() and given.get(positional[-1].name) in (
            None,
            positional[-1].default_value,
        ):
            positional.pop()
        args = [given.get(parameter.name, parameter.default_value) for parameter in positional]
        named = (parameter for parameter in schema if parameter.kwarg_only and parameter.name in given)
        return self.call(op, *args, **{p.name: given[p.name] for p in named if given[p.name] != p.default_value})

    # Committing

    def attempt(self, rule: Rule, root: Node) -> list[Node] | None:
        """Apply one rule at one node. If that changes the graph, returns the nodes that deserve another look."""
        self._root, self._staged, self._limits = root, {}, {}
        try:
            proposal = rule.apply(self, root)
            if proposal is not None:
                replacements = {root: proposal} if isinstance(proposal, Node) else proposal
                growth = self._check(replacements)
                if self.journal.admit(rule.name, root):
                    self._room -= growth
                    return self._commit(replacements)
        except Refusal as refusal:
            self.journal.refuse(rule.name, root, refusal)
        self._discard(keep=set())
        return None

    def _discard(self, keep: set[Node]) -> None:
        for node in reversed([node for node in self._staged if node not in keep]):
            self.program.graph.erase_node(node)
            del self._staged[node]

    def fits(self, replacement: Node) -> bool:
        """Whether the weights could afford this replacement of the root. Drops all else that has been built."""
        return self._growth({self._root: replacement}) <= self._room

    def _growth(self, replacements: dict[Node, Node]) -> int:
        needed = ancestors(replacements.values(), lambda node: node.all_input_nodes if node in self._staged else [])
        self._discard(keep=set(needed))
        return safety.growth(replacements.keys(), self._staged, self.constants, self._costs)

    def _check(self, replacements: dict[Node, Node]) -> int:
        growth = self._growth(replacements)
        for old, new in replacements.items():
            safety.require_same_type(old, new)
            safety.require_same_sharing(old, new, self.effects.returned, self.constants, alone=len(replacements) == 1)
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
            self._spread_layout(new, fake(old), [user for user in touched if user not in self._staged])
        for old in replacements:
            self.erase_if_unused(old)
        return touched

    def erase_dead_code(self, name: str) -> None:
        for node in reversed(self.program.graph.nodes):
            is_dead = not node.users and self.effects.is_removable(node)
            if is_dead and (is_getitem(node) or self.journal.admit(name, node)):
                self.program.graph.erase_node(node)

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
                pending += node.users if node in self.constants else ()

    def _spread_layout(self, start: Node, before: Any, readers: list[Node]) -> None:
        """Carry new strides forward for as long as they matter, and restore the old ones for readers that mind.

        Fake kernels do not always predict strides. Past one that may not, the old layout is restored regardless.
        """
        pending = [(start, before, readers, False)]
        # A node is visited once for each path to it, and only the first visit sees what its readers expect.
        expected = {start: before}
        while pending:
            node, before, readers, is_doubtful = pending.pop()
            looks_same = layouts.has_same_layout(before, fake(node))
            is_doubtful = is_doubtful or (looks_same and layouts.hints_at_other_format(before, fake(node)))
            if looks_same and (not is_doubtful or node in self._doubted):
                continue
            if is_doubtful:
                self._doubted.add(node)
            particular = []
            for reader in dict.fromkeys(reader for reader in readers if reader in node.users):
                if self._needs_old_layout(reader, node, expected[node]):
                    particular.append(reader)
                elif self.effects.is_stable(reader) and not layouts.ignores_input_layout(reader):
                    doubt = is_doubtful or not layouts.has_predictable_layout(reader)
                    expected.setdefault(reader, fake(reader))
                    pending.append((reader, fake(reader), list(reader.users), doubt))
                    reader.meta["val"] = self.program.fakes.infer(reader.target, reader.args, reader.kwargs)
            if particular:
                restored = layouts.restride(self.call, node, expected[node])
                if node in self.effects.returned:
                    self.effects.returned.update(ops.storage_of(restored))
                for reader in particular:
                    reader.replace_input_with(node, restored)

    def _needs_old_layout(self, reader: Node, node: Node, before: Any) -> bool:
        if not isinstance(before, torch.Tensor):
            return False
        reaches_caller = reader.op == "output" or (
            reader in self.effects.returned and node in ops.aliased_inputs(reader)
        )
        if self.effects.needs_strides(reader) or ops.loses_precision_by_layout(reader):
            return True
        # A returned view of an input or of state must stay one.
        return reaches_caller and layouts.is_dense(before) and ops.view_base(node).op != "placeholder"
