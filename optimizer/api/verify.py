"""`verify`"""

from frostfold.api.prepare import prepare
from frostfold.common.given_inputs import Inputs, gather_inputs
from frostfold.common.option_sets import OneOrMore
from frostfold.common.options import require_budget
from frostfold.report.records import Verification
from frostfold.serialization.sources import Source, open_source
from frostfold.verification.check import check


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
    """
    require_budget(max_error, exact)
    chosen, given = prepare({"imports": imports, "trust_pickle": trust_pickle}), gather_inputs(inputs)
    original, candidate = open_source(a, chosen), open_source(b, chosen)
    recorded = None if exact else candidate.provenance.max_error
    verdict = check(original, candidate, inputs=given, exact=exact, budget=max_error or recorded)
    original.require_files_unchanged()
    candidate.require_files_unchanged()
    return verdict
