"""Runs rules until none applies."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from frostfold.graph.nodes import op_name, packet
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule

_MOST_REWRITES_PER_NODE = 100


class _Index:
    """The rules to try at a node, by its op. The general ones are tried at every node."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.general = [rule for rule in rules if rule.roots is None]
        self.by_root: dict[Any, list[Rule]] = {}
        for rule in rules:
            for root in rule.roots or ():
                self.by_root.setdefault(root, list(self.general)).append(rule)


def run_to_fixed_point(rewriter: Rewriter, rules: Sequence[Rule], *, at_rest: Sequence[Rule] = ()) -> bool:
    """Sweep the graph, revisiting the neighbourhood of each rewrite at once, until a sweep changes nothing.

    The rules `at_rest` are known to have nothing to do, so they are not tried until something has changed.
    """
    journal = rewriter.journal
    rules = [rule for rule in rules if rule.name not in journal.skipped and (rule.exact or not rewriter.exact)]
    every, awake = _Index(rules), _Index([rule for rule in rules if rule not in at_rest])

    def visit(node: Node) -> list[Node]:
        index = awake if len(journal.applied) == start else every
        candidates = index.by_root.get(packet(node)) or index.by_root.get(op_name(node.target), index.general)
        if not candidates or node._erased or not rewriter.effects.is_stable(node) or not node.users:
            return []
        rewriter.sure_dtypes.add(node)  # a rewrite before it may have settled its dtype
        if node in rewriter.constants:
            candidates = index.general  # it will fold, whatever its form is
        for rule in candidates:
            journal.forget_refusal(rule.name, node)
        for rule in candidates:
            if (touched := rewriter.attempt(rule, node)) is not None:
                return touched
        return []

    graph = rewriter.program.graph
    start = len(journal.applied)
    most = start + _MOST_REWRITES_PER_NODE * len(graph.nodes)
    settled = None
    while settled != len(journal.applied):
        settled = len(journal.applied)
        pending = list(reversed(graph.nodes))
        while pending:
            pending += reversed(visit(pending.pop()))
            if len(journal.applied) > most:
                names = sorted({entry.rule for entry in journal.applied[-10:]})
                raise AssertionError(f"These rules undo each other: {', '.join(names)}")
        if settled != len(journal.applied):
            rewriter.review_layouts()
    return len(journal.applied) > start
