"""What `inspect --show-folded` and `inspect --why` print."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from frostfold import Explanation, Finding, FoldedValue, Link, Report, digest, format_size, recipes
from frostfold_cli.terminal import indented, left_out, plain, repeated, stdout, tail

_MOST_TREES = 8
_MOST_BRANCHES = 12
_MOST_MISSES = 10
_MOST_FINDINGS = 8
_TRACE_ENDS = 2


def trees(report: Report, everything: bool) -> Iterator[RenderableType]:
    """Tensors whose trees read the same are listed above one tree."""
    if not report.folded:
        yield Text("Nothing would fold.")
        return
    ops, tensors = digest.counted(report.constant_ops, "op"), digest.counted(len(report.folded), "tensor")
    yield Text(f"Would fold {ops} into {tensors}", "bold")
    families = digest.grouped(digest.folded_groups(report), lambda group: tuple(recipes.tree(group)))
    largest = sorted(families, key=lambda family: -sum(value.bytes for group in family for value in group))
    shown = families if everything else [family for family in families if family in largest[:_MOST_TREES]]
    for family in shown:
        branches = [
            _hanging(Text(guides, "dim"), plain(chain) + plain(weight, "blue"))
            for guides, chain, weight in recipes.tree(family[0])
        ]
        most = len(branches) if everything else _MOST_BRANCHES
        yield Group(*map(_title, family), *branches[:most], *left_out(len(branches) - most, "line"))
    yield from left_out(len(families) - len(shown), "tree")


def _title(group: list[FoldedValue]) -> RenderableType:
    types = {f"{value.dtype}{value.shape}" for value in group}
    kind = types.pop() if len(types) == 1 else f"{len(types)} shapes"
    facts = Text(f"{kind}, {format_size(sum(value.bytes for value in group))}", "dim")
    return _beside(repeated(digest.group_name(group), len(group), "bold green"), facts)


def near_misses(report: Report, everything: bool) -> Iterator[RenderableType]:
    misses = digest.near_misses(report)
    shown = misses if everything else misses[:_MOST_MISSES]
    if misses:
        yield Text("Near misses", "bold")
    for miss in shown:
        title = _beside(repeated(miss.what, miss.copies, "bold yellow"), plain(miss.module))
        lines = [*_source(miss.source), plain(f"Stays because {miss.reason}."), plain(miss.cure, "green")]
        yield Group(title, indented(Group(*lines)))
    yield from left_out(len(misses) - len(shown), "case")


def explanation(answer: Explanation, everything: bool) -> Iterator[RenderableType]:
    """Nodes that share a fate are shown once, with the trace of the first."""
    groups = digest.grouped(answer.findings, lambda finding: (finding.fate, digest.any_layer(finding.reason)))
    # What can be cured comes first, and what stays for good comes last.
    groups.sort(key=lambda group: (not group[0].cure, group[0].fate == "stays"))
    shown = groups if everything else groups[:_MOST_FINDINGS]
    for group in shown:
        first = group[0]
        reason = first.reason if len({finding.reason for finding in group}) == 1 else digest.any_layer(first.reason)
        title = Text.assemble(
            (f"{first.fate.capitalize()}: ", "bold yellow" if first.fate == "stays" else "bold green"), plain(reason)
        )
        lines = [*_members(group), *_trace(first.trace, everything)]
        if first.cure:
            lines.append(plain(first.cure, "green"))
        yield Group(title, indented(Group(*lines)))
    yield from left_out(len(groups) - len(shown), "finding")


def _members(group: list[Finding]) -> list[Text]:
    kinds = Counter(link.op for link in dict.fromkeys(finding.trace[0] for finding in group))
    listed = Text(", ").join(repeated(op, count) for op, count in kinds.items())
    return [listed + ". The first:"] if kinds.total() > 1 else []


def _trace(trace: list[Link], everything: bool) -> Iterator[RenderableType]:
    """A long trace shows only its two ends."""
    is_whole = everything or len(trace) <= 2 * _TRACE_ENDS + 1
    hidden = range(0) if is_whole else range(_TRACE_ENDS, len(trace) - _TRACE_ENDS)
    for position, link in enumerate(trace):
        if position not in hidden:
            arrow = "← " if position else ""
            label = Text.assemble((arrow, "dim"), plain(link.node, "bold"), " ", plain(f"({link.op})"))
            yield _beside(label, plain(link.module, "blue"))
            yield from map(indented, _source(link.source))
        elif position == hidden.start:
            yield Text(f"← … {len(hidden)} more", "dim")


def _source(line: str) -> list[Text]:
    return [Text(digest.printable(line), "dim", no_wrap=True, overflow="ellipsis")] if line else []


def _beside(first: Text, second: Text) -> RenderableType:
    """On one line if they fit, since a wrapped name is hard to read."""
    width = stdout().width - 2
    if len(first) + 2 + len(second) <= width:
        return Text("  ").join([first, second])
    if not second:
        return first
    return Group(first, indented(Text(tail(second.plain, width - 2), second.style)))


def _hanging(guides: Text, content: Text) -> Table:
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(guides, content)
    return grid
