"""Runs rules until none applies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from frostfold.nodes import packet
from frostfold.rewrite.rewriter import Rewriter
from frostfold.rewrite.rule import Rule

_MOST_REWRITES_PER_NODE = 100


def run_to_fixed_point(rewriter: Rewriter, rules: Sequence[Rule]) -> bool:
    """Sweep the graph, revisiting the neighbourhood of each rewrite at once, until a sweep changes nothing."""
    journal = rewriter.journal
    rules = [rule for rule in rules if rule.name not in journal.skipped and (rule.exact or not rewriter.exact)]
    general = [rule for rule in rules if rule.roots is None]
    by_root: dict[Any, list[Rule]] = defaultdict(list)
    for rule in rules:
        for root in rule.roots or ():
            by_root[root].append(rule)

    def visit(node: Node) -> list[Node]:
        if node._erased or not rewriter.effects.is_stable(node) or not node.users:
            return []
        rewriter.sure_dtypes.add(node)  # a rewrite before it may have settled its dtype
        for rule in general if node in rewriter.constants else general + by_root[packet(node)]:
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
    return len(journal.applied) > start
