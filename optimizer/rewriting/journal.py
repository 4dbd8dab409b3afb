"""The record of every rewrite that was applied or refused. Reports and the search for a faulty rewrite read it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch.fx import Node

from frostfold.graph.nodes import module_path, source_line
from frostfold.report.records import Rewrite
from frostfold.rewriting.rule import Refusal
from frostfold.rewriting.snapshots import Snapshot, kind_of

LEFT_OUT = "the result failed verification"


@dataclass
class Journal:
    """Decides which rewrites may happen, and records them. An edit asks `allows`, and is then made in `recording`."""

    #: Rules that are turned off.
    skipped: Collection[str] = ()
    #: Single rewrites to leave out, as (rule, node name).
    left_out: Collection[tuple[str, str]] = ()
    #: Stop after this many rewrites.
    limit: int | None = None
    applied: list[Rewrite] = field(default_factory=list)
    _refused: dict[tuple[str, Node], tuple[str, str]] = field(default_factory=dict)

    def allows(self, rule: str, node: Node) -> bool:
        if rule in self.skipped or len(self.applied) == self.limit:
            return False
        if (rule, node.name) in self.left_out:
            self.refuse(rule, node, Refusal(LEFT_OUT, "Pass real --inputs, in case the drawn ones are to blame."))
            return False
        return True

    @contextmanager
    def recording(self, rule: str, node: Node, detail: str = "", built: Collection[Node] = ()) -> Iterator[None]:
        """Record the edit that is made inside. `built` are its new nodes, which nothing else reads yet."""
        entry, snapshot = _entry(rule, node, detail), Snapshot(node, built)
        yield
        removed = [each.name for each in snapshot.removed()]
        self.applied.append(replace(entry, removed=removed, scenes=snapshot.before_and_after()))

    def refuse(self, rule: str, node: Node, refusal: Refusal) -> None:
        if rule not in self.skipped:
            self._refused[rule, node] = (refusal.reason, refusal.cure)

    def forget_refusal(self, rule: str, node: Node) -> None:
        """Before a rule looks at a node again, so that no reason outlives its cause."""
        self._refused.pop((rule, node), None)

    def refusals(self) -> list[Rewrite]:
        """Those whose node is still in the graph."""
        return [
            replace(_entry(rule, node, reason), cure=cure)
            for (rule, node), (reason, cure) in self._refused.items()
            if not node._erased
        ]


def _entry(rule: str, node: Node, detail: str) -> Rewrite:
    return Rewrite(rule, node.name, module_path(node), source_line(node), detail, kind_of(node))
