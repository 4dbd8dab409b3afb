"""The sections of the terminal reports."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from frostfold import Report, Summary, Verification, format_size
from frostfold_cli.terminal import plain, table

_MOST_ROWS = 9
_CURES = {
    "mutated": "it is written in place",
    "returned": "it is returned, so each call makes its own",
    "random": "it differs on every call",
    "symbolic shape": "its size is dynamic; --pin would fix it",
    "quantized weight": "folding would undo the quantization",
    "kept": "--keep matches it",
    "unknown op": "frostfold cannot tell what this op does",
    "too large": "storing it would pass --max-growth",
    "view": "it is a free view of a value that is stored anyway",
}


def _change(before: int, after: int) -> Text:
    if before == after:
        return Text("")
    return Text(f"{after / before - 1:+.1%}" if before else "new", "green" if after < before else "yellow")


def _shape(sizes: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _any_layer(name: str) -> str:
    """The name with its layer numbers starred, so that repeated layers share a row."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def totals(report: Report) -> Table:
    before, after = report.before, report.after
    grid = table(" ", ">Before", ">After", ">Change")
    grid.add_row("Ops", f"{before.ops:,}", f"{after.ops:,}", _change(before.ops, after.ops))
    grid.add_row("Weights", f"{before.weights:,}", f"{after.weights:,}", _change(before.weights, after.weights))
    sizes = before.weight_bytes, after.weight_bytes
    grid.add_row("Weight bytes", *map(format_size, sizes), _change(*sizes))
    return grid


def changes(report: Report) -> RenderableType:
    """The ops whose count changed most, beside what each rule did."""
    before, after = Counter(report.before.ops_by_kind), Counter(report.after.ops_by_kind)
    changed = sorted(
        (op for op in before | after if before[op] != after[op]), key=lambda op: -abs(before[op] - after[op])
    )
    if not changed and not report.rewrites:
        return Text("Nothing to fold or rewrite.")
    ops = table("Op", ">Before", ">After")
    for op in changed[:_MOST_ROWS]:
        ops.add_row(plain(op), str(before[op]), Text(str(after[op]), "green" if after[op] < before[op] else "yellow"))
    if rest := changed[_MOST_ROWS:]:
        ops.add_row(
            f"{len(rest)} more", *(str(sum(counts[op] for op in rest)) for counts in (before, after)), style="dim"
        )
    rules = table("Rule", ">Times")
    if report.folded:
        rules.add_row("constant folding", str(len(report.folded)))
    for rule, count in report.rule_counts.most_common():
        rules.add_row(rule, str(count))
    both = Table.grid(padding=(0, 4))
    both.add_row(ops, rules)
    return both


def kernels(report: Report) -> Table | None:
    if not report.kernels:
        return None
    grid = table("Kernel in the file", "After frostfold.load", ">Layers", ">Shapes")
    groups = defaultdict(list)
    for choice in report.kernels:
        groups[choice.stored, choice.loaded].append(choice.layers)
    for (stored, loaded), layers in groups.items():
        grid.add_row(stored, loaded, str(sum(layers)), str(len(layers)))
    return grid


def verdict(verification: Verification | None) -> Text:
    if verification is None:
        return Text("Not verified.", "yellow")
    if not verification.passed:
        return Text("Different: " if verification.could_run else "Cannot verify: ", "bold red") + plain(
            verification.failure
        )
    error = f"largest error {verification.error:.1e}" if verification.error else "identical"
    calls = f"{len(verification.cases)} call{'s' * (len(verification.cases) > 1)}"
    return Text("Verified", "bold green") + Text(
        f" on {calls}: {error} (tolerance {verification.tolerance:.0e})", "default"
    )


def warnings(report: Report) -> RenderableType | None:
    lines = [Text.assemble(("warning: ", "bold yellow"), plain(warning)) for warning in report.warnings]
    return Group(*lines) if lines else None


def outcome(report: Report) -> RenderableType:
    files = (
        Text.assemble("Wrote ", plain(path, "bold"), f" ({format_size(size)})") for path, size in report.files.items()
    )
    return Group(*filter(None, [warnings(report)]), verdict(report.verification), *files)


def folded(report: Report) -> RenderableType:
    if not report.folded:
        return Text("Nothing would fold.")
    groups = defaultdict(list)
    for value in report.folded:
        groups[_any_layer(value.module), _any_layer(value.name), _shape(value.shape)].append(value)
    grid = table("Would fold", "In module", ">Shape", ">Bytes")
    for (module, name, shape), values in groups.items():
        first = values[0]
        label = plain(first.name if len(values) == 1 else name) + Text(_times(len(values)), "cyan")
        grid.add_row(
            label,
            plain(first.module if len(values) == 1 else module, "dim"),
            plain(shape),
            format_size(sum(v.bytes for v in values)),
        )
    return grid


def near_misses(report: Report) -> Table | None:
    misses = Counter((node.op, _any_layer(node.module), _CURES[node.reason]) for node in report.unfolded)
    misses.update((refusal.rule, _any_layer(refusal.module), refusal.detail) for refusal in report.refusals)
    grid = table("Would stay", "In module", "Because")
    for (what, module, reason), count in misses.items():
        grid.add_row(plain(what) + Text(_times(count), "cyan"), plain(module, "dim"), plain(reason))
    return grid if misses else None


def signature(summary: Summary) -> Table:
    grid = table("", "", "")
    for title, values in (("Inputs", summary.inputs), ("Outputs", summary.outputs)):
        for position, value in enumerate(values):
            kind = value.dtype + ("" if value.shape is None else _shape(value.shape))
            grid.add_row(Text("" if position else title, "bold"), plain(value.name), plain(kind))
    for position, (symbol, (low, high)) in enumerate(summary.ranges.items()):
        limits = f"{low or 0} or more" if high is None else f"{low or 0} to {high}"
        grid.add_row(Text("" if position else "Dynamic", "bold"), plain(symbol), limits)
    return grid


def contents(summary: Summary) -> Table:
    grid = table("", "")
    kinds = ", ".join(f"{op} {count}" for op, count in summary.ops_by_kind.items())
    grid.add_row(Text("Weights", "bold"), f"{summary.weights:,} tensors, {format_size(summary.weight_bytes)}")
    grid.add_row(Text("Ops", "bold"), plain(f"{summary.ops:,}: {kinds}"))
    return grid
