"""`report=`: the report files that an entry point writes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.export import ExportedProgram

from frostfold.common.errors import UnusableInput, VerificationFailed
from frostfold.common.option_sets import OneOrMore
from frostfold.common.options import Options, StrPath, as_tuple
from frostfold.report.files import require_report_path, write_report
from frostfold.report.records import Report
from frostfold.serialization import destination
from frostfold.serialization.sources import Source, input_files


class ReportFiles:
    """The paths are checked before the work starts, so that a mistake costs no time."""

    def __init__(self, paths: OneOrMore[StrPath], source: Source, options: Options) -> None:
        self._source = source
        self._files = [Path(path) for path in as_tuple(paths or ())]
        for file in self._files:
            _require_writable(file)
        destination.require_apart(self._files, input_files(source, options))

    def write(self, report: Report) -> None:
        title = None if isinstance(self._source, ExportedProgram) else Path(self._source).name
        for file in self._files:
            write_report(report, file, title=title)

    @contextmanager
    def written_on_failure(self) -> Iterator[None]:
        """A failed verification gets its report too, or an earlier run's would be taken for it."""
        try:
            yield
        except VerificationFailed as failure:
            if failure.report is not None:
                self.write(failure.report)
            raise


def _require_writable(file: Path) -> None:
    """By making a draft of that name, since permissions do not tell of a read-only disk or an overlong name."""
    try:
        require_report_path(file)
        with tempfile.TemporaryDirectory(prefix=".", dir=file.parent) as drafts:
            Path(drafts, file.name).write_text("\n")
    except OSError as error:
        raise UnusableInput(f"Cannot write {file}: {error.strerror}.") from error
