"""What `optimize` and `verify` print."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from frostfold import Report, Summary, Verification, digest, format_size, speed
from frostfold_cli.terminal import plain, repeated, stdout, table, tail

_MOST_ROWS = 7
_LARGE_ERROR = 0.1
# What the table of precisions needs beside a layer's name.
_PRECISION_WIDTH, _MEASURED_WIDTH = 19, 38


def _trend(before: int, after: int) -> str:
    return "green" if after < before else "yellow"


def _rows_shown(count: int) -> int:
    """A line that says "1 more" would save nothing."""
    return count if count == _MOST_ROWS + 1 else _MOST_ROWS


def gains(reports: Mapping[str, Report]) -> Group | None:
    """Notes that several programs share stand once."""
    found = {name: gain for name, report in reports.items() if (gain := speed.gain(report))}
    lines = []
    for name, gain in found.items():
        headline = (gain.headline, "bold green" if gain.is_gain else "bold yellow")
        lines.append(Text.assemble(plain(f"{name}: " if len(reports) > 1 else "", "bold"), headline, plain(gain.rest)))
        lines += [plain(gain.details, "dim")] if gain.details else []
    notes = dict.fromkeys(note for gain in found.values() for note in gain.notes)
    return Group(*lines, *map(plain, notes)) if found else None


def totals(before: Summary, after: Summary) -> Table:
    grid = table(" ", ">Before", ">After", ">Change")
    for measure in digest.TOTALS:
        counts = measure.of(before), measure.of(after)
        if any(counts) or measure is not digest.FLOPS:
            grid.add_row(measure.title, *map(measure.format, counts), Text(digest.change(*counts), _trend(*counts)))
    return grid


def ops(before: Summary, after: Summary, everything: bool = False) -> Table | None:
    """The ops whose count changed most."""
    changed = digest.changed_ops(before, after)
    most = len(changed) if everything else _rows_shown(len(changed))
    grid = table("Ops that changed", ">Before", ">After")
    for op, old, new in changed[:most]:
        grid.add_row(plain(op), str(old), Text(str(new), _trend(old, new)))
    if rest := changed[most:]:
        _, olds, news = zip(*rest, strict=True)
        grid.add_row(f"{len(rest)} more", str(sum(olds)), str(sum(news)), style="dim")
    return grid if changed else None


def changes(report: Report) -> RenderableType:
    rules = table("Rules applied", ">Times")
    counts = digest.rule_counts(report)
    most = _rows_shown(len(counts))
    for rule, count in counts[:most]:
        rules.add_row(plain(rule), str(count))
    if rest := counts[most:]:
        rules.add_row(f"{len(rest)} more", str(sum(count for _, count in rest)), style="dim")
    sides = [side for side in (ops(report.before, report.after), rules) if side and side.row_count]
    both = Table(box=box.SQUARE, show_header=False, show_edge=False, pad_edge=False, padding=(0, 3), border_style="dim")
    both.add_row(*sides)
    return both if sides else Text("Nothing to fold or rewrite.")


def kernels(report: Report) -> Table | None:
    grid = table("Kernel in the file", "After frostfold.load", ">Layers", ">Shapes")
    for group in digest.grouped(report.kernels, lambda choice: (choice.stored, choice.loaded)):
        grid.add_row(group[0].stored, group[0].loaded, str(sum(choice.layers for choice in group)), str(len(group)))
    return grid if report.kernels else None


def precisions(report: Report) -> Table | None:
    rows = digest.precision_rows(report)
    is_measured = digest.is_measured(rows)
    grid = table("Layer", "Precision", *([">Error", ">Saves"] if is_measured else []))
    room = stdout().width - (_MEASURED_WIDTH if is_measured else _PRECISION_WIDTH)
    for row in rows:
        figures = [row.error, row.saved] if is_measured else []
        grid.add_row(repeated(tail(row.name, room), row.copies), row.precision, *figures)
    return grid if rows else None


def verdict(verification: Verification | None) -> Text:
    headline, rest = digest.verdict(verification)
    if verification is not None and not verification.passed:
        colour = "red"
    elif verification is None or verification.example_only or verification.error > _LARGE_ERROR:
        colour = "yellow"
    else:
        colour = "green"
    return Text.assemble((headline, f"bold {colour}"), plain(rest))


def written(paths: Iterable[Path]) -> list[Text]:
    return [
        Text.assemble(
            "Wrote ", plain(path, "bold"), f" ({format_size(path.stat().st_size)})", no_wrap=True, overflow="ignore"
        )
        for path in paths
    ]


def warnings(report: Report) -> list[Text]:
    return [Text.assemble(("warning: ", "bold yellow"), plain(warning)) for warning in report.warnings]


def outcome(report: Report, reports: list[Path]) -> Group:
    return Group(*warnings(report), verdict(report.verification), *written([*map(Path, report.files), *reports]))
