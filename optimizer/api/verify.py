"""`verify`"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike

from frostfold.api.prepare import prepare
from frostfold.api.several import inputs_for
from frostfold.common.given_inputs import GivenInputs, Inputs, gather_inputs
from frostfold.common.option_sets import OneOrMore
from frostfold.common.options import require_budget
from frostfold.files.mapping import releasing_files
from frostfold.files.models import matching_programs
from frostfold.report.records import Verification
from frostfold.serialization.sources import Source, open_source
from frostfold.verification.check import check


@releasing_files()
def verify(
    a: Source,
    b: Source,
    *,
    inputs: Inputs | None = None,
    exact: bool = False,
    max_error: float | None = None,
    imports: OneOrMore[str] = None,
    trust_pickle: bool = False,
) -> Verification:
    """Run both programs on inputs that suit `a`, and compare outputs and state. The result is true if they agree.

    With `max_error`, that is the relative L2 error allowed. A `b` of lower precision is held to its own budget.
    Models of several programs are compared program by program.
    """
    require_budget(max_error, exact)
    chosen, given = prepare({"imports": imports, "trust_pickle": trust_pickle}), gather_inputs(inputs)
    pairs: Mapping[str, Sequence[Source]] = {"model": (a, b)}
    if isinstance(a, (str, PathLike)) and isinstance(b, (str, PathLike)):
        pairs = matching_programs(a, b)

    def compare(first: Source, second: Source, inputs: GivenInputs | None) -> Verification:
        original, candidate = open_source(first, chosen), open_source(second, chosen)
        recorded = None if exact else candidate.provenance.max_error
        verdict = check(original, candidate, inputs=inputs, exact=exact, budget=max_error or recorded)
        original.require_files_unchanged()
        candidate.require_files_unchanged()
        return verdict

    if len(pairs) == 1:
        return compare(a, b, inputs_for(next(iter(pairs)), given))
    return _together({name: compare(one, other, inputs_for(name, given)) for name, (one, other) in pairs.items()})


def _together(verdicts: dict[str, Verification]) -> Verification:
    """The figures are those of the first program that failed, or else of the one with the largest error."""
    failed = {name: verdict for name, verdict in verdicts.items() if not verdict}
    return replace(
        next(iter(failed.values())) if failed else max(verdicts.values(), key=lambda verdict: verdict.error),
        failure="; ".join(f"{name}: {verdict.failure}" for name, verdict in failed.items()) or None,
        cases=[f"{name}: {case}" for name, verdict in verdicts.items() for case in verdict.cases],
        skipped={f"{name}: {case}": why for name, each in verdicts.items() for case, why in each.skipped.items()},
        ties=sum(verdict.ties for verdict in verdicts.values()),
        example_only=any(verdict.example_only for verdict in verdicts.values()),
    )
