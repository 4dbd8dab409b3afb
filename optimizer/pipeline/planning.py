"""Everything up to evaluation: run the passes on a copy of the program. `inspect --show-folded` stops here."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from frostfold import targets
from frostfold.common.errors import UnusableInput
from frostfold.common.gc_pause import collector_paused
from frostfold.common.options import Options
from frostfold.common.version import VERSION
from frostfold.files.provenance import Provenance
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.fold import Folded
from frostfold.folding.partition import weight_costs
from frostfold.graph.devices import require_device
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import is_getitem
from frostfold.graph.program import Program
from frostfold.pipeline import passes
from frostfold.pipeline.compilation import Compilation
from frostfold.pipeline.names import known_rules
from frostfold.pipeline.pass_manager import run_passes
from frostfold.pipeline.summarize import folded_values, summary_of, unfolded_nodes, warnings_about
from frostfold.precision.formats import ORIGINAL
from frostfold.precision.planner import PrecisionPlanner, uses_calibration
from frostfold.report.records import Report
from frostfold.rewriting.journal import Journal
from frostfold.serialization import serde
from frostfold.targets.target import Target
from frostfold.verification.check import verifying_device


@dataclass(frozen=True)
class Plan:
    """An optimized program that lacks only the values of its folded weights, and the report on it so far."""

    folded: Folded
    #: The main graph, encoded.
    graph: Any
    #: The weights that the program or its caller may change.
    state: set[Node]
    report: Report


class Planner:
    """Makes plans for one program, which it never changes. Its plans differ only as their journals do.

    For that it keeps the target and the precision planner, which remember what they have measured.
    """

    def __init__(
        self,
        original: Program,
        options: Options,
        target: Target | None = None,
        precision: PrecisionPlanner | None = None,
    ) -> None:
        self.original, self.options = original, options
        self.target = target or targets.target_named(options.target)(original, options.progress)
        if options.lowers_precision and original.weights_may_change:
            raise UnusableInput("A lower precision is judged on one set of weights, and these can change.")
        if options.lowers_precision and precision is None:
            precision = PrecisionPlanner.of(original, options)
        self.precision = precision
        self._guards_dtypes = (self.target.needs_dtype_guards or options.lowers_precision) and not options.exact

    def for_trials(self, options: Options) -> "Planner":
        """A planner of the same rewrites in the original precision, which prints nothing."""
        strict = replace(options, precision=ORIGINAL, max_error=None, observer=None, print_after=())
        planner = Planner(self.original, strict, self.target)
        planner._guards_dtypes = self._guards_dtypes
        return planner

    def start(self, journal: Journal) -> Compilation:
        """A compilation on which no pass has run yet."""
        original, options = self.original, self.options
        program = original.copy()
        evaluator = Evaluator(program.tensors, self._evaluating_device())
        # Growth is counted from the first export, so that optimizing again does not renew the allowance.
        first_bytes = original.provenance.source_weight_bytes
        if first_bytes is None:
            first_bytes = weight_costs(program)[1]
        # `check --frozen` holds a file to these rules, so none is listed that verification found fault with.
        blamed = {rule for rule, _ in journal.left_out} | set(journal.skipped).difference(options.skip)
        rules = [name for name in known_rules(options) if name not in blamed]
        program.provenance = Provenance(VERSION, options.recorded(), first_bytes, original.fingerprint, rules=rules)
        byte_limit = first_bytes + options.allowed_growth(first_bytes)
        return Compilation(
            program, options, journal, evaluator, byte_limit, self.target, self.precision, self._guards_dtypes
        )

    def _evaluating_device(self) -> torch.device:
        """Each device rounds in its own way, so `--exact` takes the one on which the result is verified."""
        chosen, home = require_device(self.options.device), self.original.device
        if not self.options.exact:
            return chosen
        return torch.device(verifying_device(self.target.device if home == "cpu" else home))

    @collector_paused()
    def plan(self, journal: Journal) -> Plan:
        done = self.start(journal)
        run_passes(passes.PASSES, done)
        graph = serde.encode_graph(done.program)
        report = Report(
            options=self.options.recorded(),
            before=summary_of(self.original),
            after=summary_of(replace(done.program, encoded_graph=graph)),
            constant_ops=sum(not is_getitem(node) for node in done.partition.constant),
            folded=folded_values(done.folded),
            unfolded=unfolded_nodes(done.partition, Dimensions(done.program)),
            rewrites=journal.applied,
            refusals=journal.refusals(),
            kernels=done.kernels,
            warnings=self._warnings(done),
            precision=done.precision_record,
        )
        return Plan(done.folded, graph, done.state, report)

    def _warnings(self, done: Compilation) -> list[str]:
        warnings = warnings_about(self.original)
        if self.precision and done.precision_record:
            warnings += self.precision.warnings(done.precision_record)
        if self.options.inputs and not self.options.verify and not uses_calibration(self.options):
            warnings.append("--inputs was not used, since nothing was verified or calibrated.")
        return warnings
