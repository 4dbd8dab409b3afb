"""`optimize`"""

from typing import Unpack

from frostfold.api.output import Output
from frostfold.api.prepare import prepare
from frostfold.api.reports import ReportFiles
from frostfold.api.result import Result
from frostfold.common.option_sets import OneOrMore, OptimizeOptions
from frostfold.common.options import StrPath
from frostfold.pipeline.planning import Planner
from frostfold.serialization.sources import Source, open_source


def optimize(
    source: Source,
    output: StrPath | None = None,
    *,
    report: OneOrMore[StrPath] = None,
    **options: Unpack[OptimizeOptions],
) -> Result:
    """Fold and rewrite a program, and verify the result. Without `output`, nothing is written.

    Options have the names of the command's flags. Raises `UnusableInput` or `VerificationFailed`.
    """
    chosen = prepare(options, OptimizeOptions)
    reports, destination = ReportFiles(report, source, chosen), Output(output, source, chosen)
    result = destination.produce(Planner(open_source(source, chosen), chosen))
    reports.write(result.report)
    return result
