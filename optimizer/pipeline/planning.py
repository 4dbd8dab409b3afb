"""Everything up to evaluation: rewrite a copy of the program, then split it. `inspect --show-folded` stops here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.common.errors import UnusableInput, suggestion
from frostfold.common.gc_pause import collector_paused
from frostfold.common.options import Options
from frostfold.common.version import VERSION
from frostfold.files.provenance import Provenance
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.fold import Folded, fold
from frostfold.folding.partition import split, weight_costs
from frostfold.graph.devices import require_device
from frostfold.graph.nodes import is_getitem
from frostfold.graph.program import Program
from frostfold.pipeline.summarize import folded_values, summary_of, unfolded_nodes, warnings_about
from frostfold.precision import lowering
from frostfold.precision.lowering import PrecisionPlanner
from frostfold.report.records import Report
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.passes import (
    control_flow,
    deduplicate,
    grouping,
    identities,
    in_place,
    keep,
    pin,
    regions,
    strides,
)
from frostfold.rewriting.passes.flat_names import flatten_names
from frostfold.rewriting.rewriter import Rewriter
from frostfold.serialization import serde
from frostfold.serialization.writer import gather_shared_state
from frostfold.targets import around_attention, cpu, cuda

RULE_NAMES = (*rules.NAMES, *(rule.name for rule in around_attention.RULES), *cpu.NAMES, *cuda.NAMES, *lowering.NAMES)
_TARGETS: dict[str, type[cpu.Target | cuda.Target]] = {"cpu": cpu.Target, "cuda": cuda.Target}


@dataclass(frozen=True)
class Plan:
    folded: Folded
    graph: Any  # the main graph, encoded
    state: set[Any]  # the weights that the program or its caller may change
    report: Report


@dataclass(frozen=True)
class Rewritten:
    """A copy of a program after the rules, in its own precision and without any target's kernels."""

    rewriter: Rewriter
    new_rewriter: Callable[[], Rewriter]
    evaluator: Evaluator
    byte_limit: int


def require_known_rules(options: Options) -> None:
    names = (*RULE_NAMES, *(rule.name for rule in options.rules))
    for name in set(options.skip).difference(names):
        hint = suggestion(name, names) or f" The rules are {', '.join(names)}."
        raise UnusableInput(f"--skip: there is no rule '{name}'.{hint}")


def rewrite(original: Program, options: Options, journal: Journal, chooser: PrecisionPlanner) -> Rewritten:
    program = original.copy()
    evaluator = Evaluator(program.tensors, require_device(options.device))
    # Growth is counted from the first export, so that optimizing again does not renew the allowance.
    first_bytes = original.provenance.source_weight_bytes
    if first_bytes is None:
        first_bytes = weight_costs(program)[1]
    byte_limit = first_bytes + options.allowed_growth(first_bytes)
    program.provenance = Provenance(VERSION, options.recorded(), first_bytes, original.fingerprint)

    keep.mark_kept(program, options.keep)
    if options.pin:
        pin.pin(program, pin.resolve_pins(program, options.pin))
    if options.target in _TARGETS and chooser.target is None:
        chooser.target = _TARGETS[options.target](program, options.progress)
    last = chooser.target.stages() if chooser.target else [rules.MERGES]
    stages = list(accumulate([*rules.stages(options.rules), *last]))
    new_rewriter = partial(Rewriter, program, journal, evaluator, byte_limit, options.exact)
    _normalize(program, journal, evaluator)
    strides.correct_strides(program)
    while True:
        rewriter = new_rewriter()
        rewriter.erase_dead_code(rules.DEAD_CODE)
        for before, stage in pairwise([(), *stages]):
            run_to_fixed_point(rewriter, stage, at_rest=before)
        while deduplicate.pool_equal_values(rewriter) and run_to_fixed_point(rewriter, stages[-1]):
            pass
        rewriter.erase_dead_code(rules.DEAD_CODE)
        # The rules may have removed the reader that kept an op in place, or made a condition constant.
        if not _normalize(program, journal, evaluator):
            return Rewritten(rewriter, new_rewriter, evaluator, byte_limit)


@collector_paused()
def plan(original: Program, options: Options, journal: Journal, chooser: PrecisionPlanner | None = None) -> Plan:
    chooser = chooser or PrecisionPlanner.of(original, options)
    rewritten = rewrite(original, options, journal, chooser)
    rewriter, program, precision = rewritten.rewriter, rewritten.rewriter.program, None
    if options.lowers_precision:
        rewriter, precision = chooser.lower(rewriter, rewritten.new_rewriter)
    kernels = chooser.target.lower(rewriter) if chooser.target else []
    if chooser.target or precision:
        deduplicate.pool_equal_values(rewriter)

    effects = Effects(program)
    division = split(program, Constants(program, effects), rewritten.byte_limit)
    folded = fold(program, effects, division, rewritten.evaluator)
    for kind, names in options.fuse.items():
        grouping.group(program, grouping.accepting(names), kind)
    in_place.reuse_temporaries(program, everywhere=options.target != "portable")
    state = effects.volatile.intersection(program.weights)
    gather_shared_state(program, state)
    if options.target != "portable":
        flatten_names(program, state)

    graph = serde.encode_graph(program)
    report = Report(
        options=options.recorded(),
        before=summary_of(original),
        after=summary_of(replace(program, encoded_graph=graph)),
        constant_ops=sum(not is_getitem(node) for node in division.constant),
        folded=folded_values(folded),
        unfolded=unfolded_nodes(division),
        rewrites=journal.applied,
        refusals=journal.refusals(),
        kernels=kernels,
        warnings=[*warnings_about(original), *chooser.warnings()],
        precision=precision,
    )
    return Plan(folded, graph, state, report)


def _normalize(program: Program, journal: Journal, evaluator: Evaluator) -> bool:
    """Returns whether anything changed."""
    before = len(journal.applied)
    regions.inline_regions(program, journal)
    while control_flow.take_constant_branches(program, journal, evaluator):
        regions.inline_regions(program, journal)
    identities.remove_identities(program, journal)
    functionalized = in_place.make_functional(program)
    control_flow.lift_constants(program, journal)
    deduplicate.pool_tied_weights(program, journal)
    return functionalized or len(journal.applied) > before
