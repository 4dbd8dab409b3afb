"""`optimize`"""

from os import PathLike
from pathlib import Path
from typing import Unpack

from frostfold.api.gain import timed
from frostfold.api.output import Output
from frostfold.api.prepare import prepare
from frostfold.api.reports import ReportFiles
from frostfold.api.result import Result
from frostfold.api.several import optimize_all
from frostfold.common.option_sets import OneOrMore, OptimizeOptions
from frostfold.common.options import StrPath, as_tuple
from frostfold.files.mapping import releasing_files
from frostfold.files.models import programs
from frostfold.pipeline.planning import Planner
from frostfold.serialization.sources import Source, open_source


@releasing_files()
def optimize(
    source: Source,
    output: StrPath | None = None,
    *,
    report: OneOrMore[StrPath] = None,
    **options: Unpack[OptimizeOptions],
) -> Result:
    """Fold and rewrite each program, and verify and time the result. Without `output`, nothing is written.

    Options have the names of the command's flags. Raises `UnusableInput` or `VerificationFailed`.
    """
    chosen = prepare(options, OptimizeOptions)
    if isinstance(source, (str, PathLike)) and (Path(source).is_dir() or len(programs(source)) > 1):
        report_paths = [Path(path) for path in as_tuple(report or ())]
        return optimize_all(Path(source), None if output is None else Path(output), report_paths, chosen)
    reports, destination = ReportFiles(report, source, chosen), Output(output, source, chosen)
    with reports.written_on_failure():
        result = destination.produce(Planner(open_source(source, chosen), chosen))
    result = timed(result, source, chosen)
    reports.write(result.report)
    return result
