"""`preview`"""

from typing import Unpack

from frostfold.api.prepare import prepare
from frostfold.api.reports import ReportFiles
from frostfold.common.option_sets import OneOrMore, PreviewOptions
from frostfold.common.options import StrPath
from frostfold.files.mapping import releasing_files
from frostfold.pipeline.planning import Planner
from frostfold.report.records import Report
from frostfold.rewriting.journal import Journal
from frostfold.serialization.sources import Source, open_source


@releasing_files()
def preview(source: Source, *, report: OneOrMore[StrPath] = None, **options: Unpack[PreviewOptions]) -> Report:
    """The report that `optimize` would give, without evaluating, verifying or writing the program."""
    chosen = prepare(options, PreviewOptions)
    reports, original = ReportFiles(report, source, chosen), open_source(source, chosen)
    chosen.progress("Rewriting")
    planned = Planner(original, chosen).plan(Journal(chosen.skip)).report
    original.require_files_unchanged()
    reports.write(planned)
    return planned
