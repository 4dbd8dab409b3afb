"""Holds a lower precision to its budget on the inputs that were not seen, or says that it may not hold there."""

from dataclasses import replace

from frostfold.common.options import Options
from frostfold.precision.formats import AUTO
from frostfold.report.records import Verification
from frostfold.verification.margin import COVERAGE, PLENTY

# Their errors have not changed since they were judged without a margin, and a command that passed then still must.
_ONLY_WARNED = ("bf16", "fp16")
_ENOUGH_INPUTS = 8


def with_margin(verdict: Verification, options: Options) -> Verification:
    """Fails a verdict that leaves too little margin, if the user named the budget or `auto` can choose again."""
    is_promised = options.precision == AUTO or (options.has_given_budget and options.precision not in _ONLY_WARNED)
    shortfall = _shortfall(verdict) if verdict.passed and is_promised else None
    return replace(verdict, passed=False, failure=shortfall) if shortfall else verdict


def budget_warnings(verdict: Verification | None, options: Options) -> list[str]:
    found = []
    if options.max_error is not None and options.max_error > 1:
        found.append(
            f"--max-error {options.max_error:g} allows an error that is larger than the output itself. "
            f"For {options.max_error:g}%, pass {options.max_error / 100:g}."
        )
    if verdict is None or verdict.bound is None:
        return found
    if shortfall := _shortfall(verdict):
        found.append(f"New inputs may exceed the budget: {shortfall}.")
    elif (count := len(verdict.cases)) < _ENOUGH_INPUTS:
        found.append(
            f"The bound for new inputs rests on only {count} of them. Pass {_ENOUGH_INPUTS}, or better {PLENTY}."
        )
    return found


def _shortfall(verdict: Verification) -> str | None:
    if verdict.bound is None or verdict.bound <= verdict.tolerance:
        return None
    advice = f" ({PLENTY} inputs would narrow this margin)" if len(verdict.cases) < PLENTY else ""
    return (
        f"the error reached {verdict.error:.3g}, so {COVERAGE:.0%} of new inputs need a budget of {verdict.bound:.3g}"
        f"{advice}, and --max-error is {verdict.tolerance:g}"
    )
