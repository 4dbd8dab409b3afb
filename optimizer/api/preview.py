"""`preview`"""

from typing import Unpack

from frostfold.api.prepare import prepare
from frostfold.api.reports import reporter
from frostfold.common.option_sets import OneOrMore, PreviewOptions
from frostfold.common.options import StrPath
from frostfold.pipeline.planning import plan
from frostfold.report.records import Report
from frostfold.rewriting.journal import Journal
from frostfold.serialization.sources import Source, open_source


def preview(source: Source, *, report: OneOrMore[StrPath] = None, **options: Unpack[PreviewOptions]) -> Report:
    """The report that `optimize` would give, without evaluating, verifying or writing the program."""
    chosen = prepare(options, PreviewOptions)
    write_reports, original = reporter(report, source, chosen), open_source(source, chosen)
    chosen.progress("Rewriting")
    write_reports(planned := plan(original, chosen, Journal(chosen.skip)).report)
    return planned
