"""`--report`, for the commands that take it."""

from pathlib import Path

import frostfold


def require_paths(paths: list[Path] | None) -> None:
    for path in paths or ():
        frostfold.require_report_path(path)


def write_all(report: frostfold.Report, paths: list[Path] | None, model: Path) -> dict[str, int]:
    """Returns the size of each file."""
    for path in paths or ():
        frostfold.write_report(report, path, title=model.name)
    return {str(path): path.stat().st_size for path in paths or ()}
