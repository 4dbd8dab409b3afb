"""The loop of every run: plan, evaluate, verify, and if that fails, mend the plan and go round again."""

from dataclasses import replace

from frostfold.common.errors import VerificationFailed
from frostfold.common.options import Options
from frostfold.graph.program import Program
from frostfold.pipeline.bisection import Repairs
from frostfold.pipeline.budget import budget_warnings, with_margin
from frostfold.pipeline.planning import Plan, Planner
from frostfold.pipeline.sinks import OnTrial, Sink
from frostfold.precision.formats import AUTO
from frostfold.report.records import Verification
from frostfold.verification.check import check


def until_verified(original: Program, options: Options, sink: Sink) -> tuple[Program, Plan]:
    """The program that the sink gave, and its plan, whose report holds the verdict. Raises `VerificationFailed`."""
    planner = Planner(original, options)
    return plan_and_verify(planner, sink, repairs_before_lowering(planner))


def repairs_before_lowering(planner: Planner) -> Repairs:
    """An error budget could hide a faulty rewrite, so the rewrites are first verified in the original precision."""
    original, options = planner.original, planner.options
    repairs = Repairs(options.skip)
    if options.lowers_precision and options.verify:
        inputs = None if original.interface.example else options.inputs  # the final verdict runs them all
        plan_and_verify(planner.for_trials(replace(options, inputs=inputs)), OnTrial(), repairs)
    return repairs


def plan_and_verify(planner: Planner, sink: Sink, repairs: Repairs) -> tuple[Program, Plan]:
    original, options = planner.original, planner.options
    while True:
        options.progress("Rewriting")
        plan = planner.plan(repairs.journal())
        options.progress("Folding")
        program = sink.materialize(plan)
        verdict = None
        if options.verify:
            options.progress("Verifying")
            verdict = _verdict_on(program, plan, original, options)
        original.require_files_unchanged()
        warnings = [*plan.report.warnings, *repairs.warnings, *_warnings_about(verdict)]
        warnings += budget_warnings(verdict, options)
        plan = replace(plan, report=replace(plan.report, verification=verdict, warnings=warnings))
        if verdict is None or verdict.passed:
            return program, plan
        del program  # it may be mapped from a draft, which is about to be written again or removed
        try:
            _mend(planner, plan, verdict, repairs)
        except VerificationFailed as failure:
            failure.report = plan.report
            raise


def _verdict_on(program: Program, plan: Plan, original: Program, options: Options) -> Verification:
    held_out = plan.report.precision.held_out if plan.report.precision else ()
    verdict = check(
        original, program, inputs=options.inputs, exact=options.exact, budget=options.max_error, held_out=held_out
    )
    return with_margin(verdict, options)


def _warnings_about(verdict: Verification | None) -> list[str]:
    if verdict is None or not (verdict.example_only and verdict.skipped):
        return []
    reason = next(iter(verdict.skipped.values()))
    return [f"Only the example was verified, since the original fails on each variation ({reason}). Pass --inputs."]


def _mend(planner: Planner, plan: Plan, verdict: Verification, repairs: Repairs) -> None:
    """Make the next plan differ from the one that failed, or raise."""
    if not verdict.could_run:
        raise VerificationFailed(f"Cannot verify: {verdict.failure}. Pass --inputs, or --no-verify to go without.")
    message = f"Verification failed, so nothing was written: {verdict.failure}."
    if planner.precision is None:
        planner.options.progress("Searching for the rewrite that fails")
        if not repairs.leave_out_culprit(planner, plan.report.rewrites, verdict):
            raise VerificationFailed(message)
    elif not planner.precision.leave_more_margin():
        if planner.options.precision != AUTO:
            message += " Raise --max-error, or let --precision auto choose for each layer."
        raise VerificationFailed(message)
