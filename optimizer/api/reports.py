"""`report=`: the report files that an entry point writes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from frostfold.api.prepare import files_read
from frostfold.common.options import Options, as_tuple
from frostfold.report.files import require_report_path, write_report
from frostfold.report.records import Report
from frostfold.serialization import destination
from frostfold.serialization.sources import Source


def reporter(paths: Any, source: Source, options: Options) -> Callable[[Report], None]:
    """The paths are checked before the work starts, so that a typo costs no time."""
    files = list(map(Path, as_tuple(paths or ())))
    for file in files:
        require_report_path(file)
    destination.require_apart(files, files_read(source, options))

    def write(report: Report) -> None:
        for file in files:
            write_report(report, file, title=None if isinstance(source, ExportedProgram) else Path(source).name)

    return write
