"""What plain `inspect` prints."""

from collections.abc import Iterable

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from frostfold import Inspection, digest, format_size
from frostfold_cli.terminal import left_out, plain, repeated, stdout, table, tail

_MOST_LISTED = 6
_MOST_OPS = 24
_FIGURES_WIDTH = 36


def overview(summary: Inspection, everything: bool) -> Table:
    def some(lines: Iterable[Text]) -> list[Text]:
        listed = list(lines)
        return listed if everything else listed[:_MOST_LISTED] + left_out(len(listed) - _MOST_LISTED, "line")

    def typed(name: str, kind: str) -> Text:
        return Text.assemble(plain(name), "  ", plain(kind, "cyan"), overflow="fold")

    # Each dynamic size is also named as `--pin` takes it, after the first input that has it.
    axes = {
        size: f" ({value.name}.{axis})"
        for value in reversed(summary.inputs)
        for axis, size in enumerate(value.shape or ())
    }
    state = digest.grouped(summary.mutated, digest.any_layer)
    sections = {
        "Inputs": some(typed(value.name, value.type) for value in summary.inputs),
        "Outputs": some(typed(value.name, value.type) for value in summary.outputs),
        "Dynamic": some(
            typed(symbol + axes.get(symbol, ""), digest.size_range(limits)) for symbol, limits in summary.ranges.items()
        ),
        "Mutates": some(repeated(digest.shared_name(names), len(names)) for names in state) or [Text("nothing")],
        "Weights": [Text(f"{digest.counted(summary.weights, 'tensor')}, {format_size(summary.weight_bytes)}")],
        "FLOPs": [Text(f"{digest.FLOPS.format(summary.flops)} in products, at the example's sizes")],
        "Fused": some(repeated(kind, count) for kind, count in summary.fusion_groups.items()),
        "Saved by": [plain(f"torch {summary.torch_version or 'of an unknown version'}")],
        "Frozen by": _provenance(summary),
    }
    grid = table("", "")
    grid.columns[0].no_wrap = True
    for title, lines in sections.items():
        if lines:
            grid.add_row(Text(title, "bold"), Group(*lines))
    return grid


def _provenance(summary: Inspection) -> list[Text]:
    if not (recorded := summary.provenance):
        return []
    lines = [plain(f"frostfold {recorded.get('version')} {digest.as_flags(recorded.get('options', {}))}")]
    if fingerprint := recorded.get("source_fingerprint"):
        lines.append(plain(f"from the source with fingerprint {str(fingerprint)[:16]}", "dim"))
    return lines


def modules(summary: Inspection, everything: bool) -> Table | None:
    rows = digest.by_module(summary, everything=everything)
    grid = table("Module", *(f">{measure.title}" for measure in digest.COSTS))
    for row in rows:
        name = row.name if everything else tail(row.name, stdout().width - _FIGURES_WIDTH)
        figures = (measure.across(row.costs) if measure.of(row.costs[0]) else "" for measure in digest.COSTS)
        grid.add_row(repeated(name, row.copies), *figures)
    return grid if len(rows) > 1 else None


def ops(summary: Inspection, everything: bool) -> RenderableType:
    kinds = list(summary.ops_by_kind.items())
    shown = kinds if everything else kinds[:_MOST_OPS]
    width = len(str(max(summary.ops_by_kind.values(), default=0)))
    cells = [Text.assemble((f"{count:>{width}} ", "cyan"), plain(op)) for op, count in shown]
    return Group(
        Text(digest.counted(summary.ops, "op"), "bold"),
        Columns(cells, padding=(0, 2), column_first=True),
        *left_out(len(kinds) - len(shown), "kind"),
    )
