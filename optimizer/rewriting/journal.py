"""The record of every rewrite that was applied or refused. Reports and the search for a faulty rewrite read it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from torch.fx import Node

from frostfold.graph.nodes import module_path, source_line
from frostfold.report.records import Rewrite
from frostfold.rewriting.rule import Refusal
from frostfold.rewriting.snapshots import Snapshot, kind_of

LEFT_OUT = "the result failed verification"


@dataclass
class Journal:
    skipped: Collection[str] = ()
    #: Single rewrites to leave out, as (rule, node name).
    left_out: Collection[tuple[str, str]] = ()
    #: Stop after this many rewrites.
    limit: int | None = None
    _applied: list[Rewrite] = field(default_factory=list)
    _scene: Snapshot | None = None
    _refused: dict[tuple[str, Node], tuple[str, str]] = field(default_factory=dict)

    @property
    def applied(self) -> list[Rewrite]:
        """A rewrite is admitted before it is made, so its pictures are finished when the journal is next read."""
        if self._scene:
            removed = [node.name for node in self._scene.removed()]
            self._applied[-1] = replace(self._applied[-1], removed=removed, scenes=self._scene.before_and_after())
            self._scene = None
        return self._applied

    def admit(self, rule: str, node: Node, detail: str = "") -> bool:
        """Ask for leave to apply a rewrite that is ready, and record it."""
        if rule in self.skipped or len(self.applied) == self.limit:
            return False
        if (rule, node.name) in self.left_out:
            self.refuse(rule, node, Refusal(LEFT_OUT))
            return False
        self.applied.append(_entry(rule, node, detail))
        self._scene = Snapshot(node)
        return True

    def refuse(self, rule: str, node: Node, refusal: Refusal) -> None:
        if rule not in self.skipped:
            self._refused[rule, node] = (refusal.reason, refusal.cure)

    def refusals(self) -> list[Rewrite]:
        """Those whose node is still in the graph."""
        return [
            replace(_entry(rule, node, reason), cure=cure)
            for (rule, node), (reason, cure) in self._refused.items()
            if not node._erased
        ]


def _entry(rule: str, node: Node, detail: str) -> Rewrite:
    return Rewrite(rule, node.name, module_path(node), source_line(node), detail, kind_of(node))
