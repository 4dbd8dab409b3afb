"""Verifies a plan's result, and if that fails, finds the rewrite that is to blame."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from frostfold.common.errors import VerificationFailed
from frostfold.common.options import Options
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.graph.tensors import clone_together
from frostfold.pipeline.planning import Plan, plan
from frostfold.precision.lowering import PrecisionPlanner
from frostfold.report.records import Rewrite, Verification
from frostfold.rewriting.journal import Journal
from frostfold.verification.check import check

_MOST_REPAIRS, _MOST_CHOICES = 6, 5
# Not in proportion to the miss: one touchy input can miss by far, and be cured by a small change.
_TIGHTENING = 0.8

#: Evaluates a plan, and gives the program to verify.
Finish = Callable[[Plan], Program]


def in_memory(planned: Plan) -> Program:
    """The program with weights of its own, so that it and its source cannot change each other."""
    program = planned.folded.program
    shared = clone_together({node: tensor for node, tensor in program.tensors.items() if node in planned.state})
    others = {node: tensor for node, tensor in program.tensors.items() if node not in shared}
    copies = {node: tensor.clone() for node, tensor in (*others.items(), *planned.folded.values())}
    return replace(program, tensors=shared | copies)


def on_trial(planned: Plan) -> Program:
    """The program for verifying only. It shares the weights of its source, and verification copies the state."""
    program, scratch = planned.folded.program, Scratch()
    return replace(program, tensors=program.tensors | {node: scratch.hold(v) for node, v in planned.folded.values()})


def until_verified(original: Program, options: Options, finish: Finish) -> tuple[Program, Plan]:
    if not options.lowers_precision:
        program, planned, _ = _until_equal(original, options, finish)
        return program, planned
    chooser = PrecisionPlanner.of(original, options)
    return within_budget(original, chooser, faulty_rewrites(original, options), finish)


def faulty_rewrites(original: Program, options: Options) -> list[Rewrite]:
    """An error budget could hide one, so the rewrites are first verified in the original precision."""
    inputs = None if original.interface.example else options.inputs  # the verdict will run them all
    strict = replace(options, precision="original", max_error=None, observer=Options().observer, inputs=inputs)
    return _until_equal(original, strict, on_trial)[2] if options.verify else []


def within_budget(
    original: Program, chooser: PrecisionPlanner, culprits: list[Rewrite], finish: Finish
) -> tuple[Program, Plan]:
    """If the choice of `auto` is over the budget, it chooses again with more margin, and in the end all fp32."""
    options = chooser.options
    for attempt in count(1):
        program, planned = _attempt(original, options, culprits, finish, chooser)
        if not options.verify:
            return program, planned
        verdict = _verdict(original, program, options)
        if verdict.passed:
            return program, _verified(planned, verdict, culprits)
        if options.precision != "auto" or not chooser.aim:
            break
        chooser.aim *= _TIGHTENING if attempt < _MOST_CHOICES else 0
    advice = "" if options.precision == "auto" else " Raise --max-error, or let --precision auto choose for each layer."
    raise VerificationFailed(f"Verification failed, so nothing was written: {verdict.failure}.{advice}")


def _until_equal(original: Program, options: Options, finish: Finish) -> tuple[Program, Plan, list[Rewrite]]:
    """If verification fails, find the rewrite that is to blame, leave it out and try again."""
    culprits: list[Rewrite] = []
    while True:
        program, planned = _attempt(original, options, culprits, finish)
        if not options.verify:
            return program, planned, culprits
        verdict = _verdict(original, program, options)
        if verdict.passed:
            return program, _verified(planned, verdict, culprits), culprits
        options.progress("Searching for the rewrite that fails")
        culprit = _bisect(original, options, culprits, planned.report.rewrites)
        if culprit is None or len(culprits) == _MOST_REPAIRS:
            raise VerificationFailed(f"Verification failed, so nothing was written: {verdict.failure}.")
        culprits.append(culprit)


def _attempt(
    original: Program,
    options: Options,
    culprits: list[Rewrite],
    finish: Finish,
    chooser: PrecisionPlanner | None = None,
) -> tuple[Program, Plan]:
    options.progress("Rewriting")
    planned = plan(original, options, journal_without(options, culprits), chooser)
    options.progress("Folding")
    return finish(planned), planned


def _verdict(original: Program, program: Program, options: Options) -> Verification:
    options.progress("Verifying")
    budget = options.budget if options.lowers_precision else None
    verdict = check(original, program, inputs=options.inputs, exact=options.exact, budget=budget)
    if not verdict.could_run:
        raise VerificationFailed(f"Cannot verify: {verdict.failure}. Pass --inputs, or --no-verify to go without.")
    return verdict


def _verified(planned: Plan, verdict: Verification, culprits: list[Rewrite]) -> Plan:
    warnings = [*planned.report.warnings, *map(_left_out_warning, culprits)]
    return replace(planned, report=replace(planned.report, verification=verdict, warnings=warnings))


def journal_without(options: Options, culprits: list[Rewrite], limit: int | None = None) -> Journal:
    """A rule that is to blame twice is left out altogether."""
    blamed = [culprit.rule for culprit in culprits]
    skipped = {*options.skip, *(rule for rule in blamed if blamed.count(rule) > 1)}
    return Journal(skipped, {(culprit.rule, culprit.node) for culprit in culprits}, limit)


def _bisect(original: Program, options: Options, culprits: list[Rewrite], rewrites: list[Rewrite]) -> Rewrite | None:
    def fails(limit: int) -> bool:
        program = on_trial(plan(original, options, journal_without(options, culprits, limit)))
        return not check(original, program, inputs=options.inputs, exact=options.exact).passed

    first_failing = bisect_left(range(len(rewrites) + 1), True, key=fails)
    return rewrites[first_failing - 1] if 0 < first_failing <= len(rewrites) else None


def _left_out_warning(culprit: Rewrite) -> str:
    where = f" ({culprit.source})" if culprit.source else ""
    return f"Left out {culprit.rule} at {culprit.node}{where}: with it, the result failed verification."
