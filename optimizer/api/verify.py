"""`verify`"""

from typing import Any

from frostfold.api.prepare import prepare
from frostfold.common.options import StrPath, require_budget
from frostfold.report.records import Verification
from frostfold.serialization.sources import Source, open_source
from frostfold.verification.check import check


def verify(
    a: Source,
    b: Source,
    *,
    inputs: StrPath | None = None,
    exact: bool = False,
    max_error: float | None = None,
    imports: Any = (),
    trust_pickle: bool = False,
) -> Verification:
    """Run both programs on inputs that suit `a`, and compare outputs and state. The result is true if they agree.

    With `max_error`, that is the relative L2 error allowed. A `b` of lower precision is held to its own budget.
    """
    require_budget(max_error, exact)
    options = prepare({"imports": imports, "trust_pickle": trust_pickle})
    original, candidate = open_source(a, options), open_source(b, options)
    recorded = None if exact else candidate.provenance.max_error
    return check(original, candidate, inputs=inputs, exact=exact, budget=max_error or recorded)
