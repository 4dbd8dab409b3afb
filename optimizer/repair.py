"""Verifies a plan's result, and if that fails, finds the rewrite that is to blame."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from frostfold.errors import VerificationFailed
from frostfold.journal import Journal
from frostfold.options import Options
from frostfold.planning import Plan, plan
from frostfold.program import Program
from frostfold.report.records import Rewrite
from frostfold.tensors import clone_together
from frostfold.verification.check import check

_MOST_REPAIRS = 6


def in_memory(planned: Plan) -> Program:
    """The program with weights of its own, so that it and its source cannot change each other."""
    program = planned.folded.program
    shared = clone_together({node: tensor for node, tensor in program.tensors.items() if node in planned.state})
    others = {node: tensor for node, tensor in program.tensors.items() if node not in shared}
    copies = {node: tensor.clone() for node, tensor in (*others.items(), *planned.folded.values())}
    return replace(program, tensors=shared | copies)


def until_verified(original: Program, options: Options, finish: Callable[[Plan], Program]) -> tuple[Program, Plan]:
    """If verification fails, find the rewrite that is to blame, leave it out and try again."""
    culprits: list[Rewrite] = []
    while True:
        options.progress("Rewriting")
        planned = plan(original, options, _journal(options, culprits))
        options.progress("Folding")
        program = finish(planned)
        if not options.verify:
            return program, planned
        options.progress("Verifying")
        verdict = check(original, program, inputs=options.inputs, exact=options.exact)
        if verdict.passed:
            warnings = [*planned.report.warnings, *map(_left_out_warning, culprits)]
            report = replace(planned.report, verification=verdict, warnings=warnings)
            return program, replace(planned, report=report)
        if not verdict.could_run:
            raise VerificationFailed(f"Cannot verify: {verdict.failure}. Pass --inputs, or --no-verify to go without.")
        options.progress("Searching for the rewrite that fails")
        culprit = _bisect(original, options, culprits, planned.report.rewrites)
        if culprit is None or len(culprits) == _MOST_REPAIRS:
            raise VerificationFailed(f"Verification failed, so nothing was written: {verdict.failure}.")
        culprits.append(culprit)


def _journal(options: Options, culprits: list[Rewrite], limit: int | None = None) -> Journal:
    """A rule that is to blame twice is left out altogether."""
    blamed = [culprit.rule for culprit in culprits]
    skipped = {*options.skip, *(rule for rule in blamed if blamed.count(rule) > 1)}
    return Journal(skipped, {(culprit.rule, culprit.node) for culprit in culprits}, limit)


def _bisect(original: Program, options: Options, culprits: list[Rewrite], rewrites: list[Rewrite]) -> Rewrite | None:
    def fails(count: int) -> bool:
        program = in_memory(plan(original, options, _journal(options, culprits, limit=count)))
        return not check(original, program, inputs=options.inputs, exact=options.exact).passed

    first_failing = bisect_left(range(len(rewrites) + 1), True, key=fails)
    return rewrites[first_failing - 1] if 0 < first_failing <= len(rewrites) else None


def _left_out_warning(culprit: Rewrite) -> str:
    where = f" ({culprit.source})" if culprit.source else ""
    return f"Left out {culprit.rule} at {culprit.node}{where}: with it, the result failed verification."
