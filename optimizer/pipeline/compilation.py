"""What the passes of one plan share."""

from dataclasses import dataclass, field

from torch.fx import Node

from frostfold.common.options import Options
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.fold import Folded
from frostfold.folding.partition import Split
from frostfold.graph.program import Program
from frostfold.precision.conversion import Conversion
from frostfold.precision.planner import PrecisionPlanner
from frostfold.report.records import KernelChoice, Precision
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.rewriter import Rewriter
from frostfold.targets.target import Target


@dataclass
class Compilation:
    """A private copy of a program on its way through the passes, with what they need and what they have found."""

    program: Program
    options: Options
    journal: Journal
    evaluator: Evaluator
    #: The size that the weights may grow to.
    byte_limit: int
    target: Target
    #: None unless a lower precision was asked for.
    precision: PrecisionPlanner | None
    #: Whether fp32 layers will be replaced by ops that accept dtypes which ATen refuses.
    guards_dtypes: bool

    #: The names of the passes that have changed the graph so far.
    changed_by: set[str] = field(default_factory=set)
    conversion: Conversion | None = None
    precision_record: Precision | None = None
    kernels: list[KernelChoice] = field(default_factory=list)
    # The pass `fold` sets these three. `state` holds the weights that the program or its caller may change.
    partition: Split = field(init=False, repr=False)
    folded: Folded = field(init=False, repr=False)
    state: set[Node] = field(init=False, repr=False)

    _rewriter: Rewriter | None = None

    @property
    def rewriter(self) -> Rewriter:
        """It owns the analyses of the graph, and keeps them current for the edits that go through it."""
        if self._rewriter is None:
            self._rewriter = Rewriter(self.program, self.journal, self.evaluator, self.byte_limit, self.options.exact)
        return self._rewriter

    def forget_analyses(self) -> None:
        self._rewriter = None
