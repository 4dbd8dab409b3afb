"""`--report FILE`: the format follows the suffix."""

import json
from dataclasses import replace
from pathlib import Path

from frostfold.common.errors import UnusableInput
from frostfold.common.options import StrPath
from frostfold.report.records import Report

_SUFFIXES = (".json", ".md", ".html")


def require_report_path(path: StrPath) -> None:
    path = Path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise UnusableInput(f"--report takes a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file, not '{path}'.")
    if not path.parent.is_dir():
        raise UnusableInput(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise UnusableInput(f"Cannot write {path}: it is a folder.")
    if path.suffix == ".json" and path.is_file() and b'"weight_map"' in path.read_bytes():
        raise UnusableInput(f"{path} is the index of a checkpoint. Choose another name with --report.")


def write_report(report: Report, path: StrPath, title: str | None = None) -> None:
    """Reports get passed around, so they name files without their folders."""
    from frostfold.files.staging import staged_files
    from frostfold.report.pages import render

    require_report_path(path)
    path = Path(path)
    shared = replace(report, files={Path(name).name: size for name, size in report.files.items()})
    if path.suffix.lower() == ".json":
        text = json.dumps(shared.to_dict(), indent=2) + "\n"
    else:
        text = render(shared, path.suffix.lower(), title or next(iter(shared.files), "Program"))
    with staged_files(path.parent, [path.name]) as drafts:
        (drafts / path.name).write_text(text, encoding="utf-8")
