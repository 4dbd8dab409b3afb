"""How `optimize` and `split` show their progress and their report."""

from pathlib import Path

import frostfold
from frostfold_cli.terminal import show, show_json, warn
from frostfold_cli.views import results

STEPS = ("Reading", "Rewriting", "Folding", "Verifying")


def present(report: frostfold.Report, report_paths: list[Path], as_json: bool, quiet: bool) -> None:
    if as_json:
        show_json(report)
    elif quiet:
        warn(report.warnings)
    else:
        show(
            results.totals(report.before, report.after),
            results.changes(report),
            results.kernels(report),
            results.precisions(report),
            results.outcome(report, report_paths),
        )
