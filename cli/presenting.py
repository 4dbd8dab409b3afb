"""How commands show a record for each program of a model, and how `optimize` and `split` show their reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rich.console import Group, RenderableType

import frostfold
from frostfold_cli.terminal import plain, show, show_json, warn
from frostfold_cli.views import results

STEPS = ("Reading", "Rewriting", "Folding", "Verifying", "Timing")
Record = TypeVar("Record")
Sections = Iterable[RenderableType | None]


def show_each(
    records: Mapping[str, Record],
    view: Callable[[Record], Sections],
    as_json: bool,
    footer: Sections = (),
    header: Sections = (),
) -> None:
    """One program's record is shown as it is, and those of several under their names."""
    first, *others = records.values()
    if as_json:
        show_json(frostfold.Several(dict(records)) if others else first)
    elif others:
        headed = ((plain(f"Program {name}", "bold reverse"), *view(record)) for name, record in records.items())
        show(*header, *(section for sections in headed for section in sections), *footer)
    else:
        show(*header, *view(first), *footer)


def report_files(paths: Iterable[Path], programs: Mapping[str, object]) -> dict[str, list[Path]]:
    return {name: [frostfold.path_for(p, name) if len(programs) > 1 else p for p in paths] for name in programs}


def present(reports: dict[str, frostfold.Report], report_paths: list[Path], as_json: bool, quiet: bool) -> None:
    if quiet and not as_json:
        for name, report in reports.items():
            warn([f"{name}: {warning}" if len(reports) > 1 else warning for warning in report.warnings])
    elif as_json or len(reports) == 1:
        show_each(reports, lambda report: _sections(report, report_paths), as_json, header=[results.gains(reports)])
    else:
        files = {Path(file): None for report in reports.values() for file in report.files}
        pages = (path for paths in report_files(report_paths, reports).values() for path in paths)
        footer = [Group(*results.written([*files, *pages]))]
        show_each(
            reports, lambda report: _sections(replace(report, files={}), []), as_json, footer, [results.gains(reports)]
        )


def _sections(report: frostfold.Report, report_paths: list[Path]) -> Sections:
    return (
        results.totals(report.before, report.after),
        results.changes(report),
        results.kernels(report),
        results.precisions(report),
        results.outcome(report, report_paths),
    )
