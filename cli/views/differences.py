"""What `diff` prints."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from frostfold import Change, Line, digest
from frostfold_cli.terminal import left_out, plain, repeated, stdout, tail

_COLOURS = {"-": "red", "+": "green", "~": "yellow", " ": "dim"}
_MOST_CHANGES = 6  # of each sign
_MOST_HUNKS = 6
_MOST_LINES = 6  # of each sign in a hunk
_HANGING_INDENT = "    "


def _sign(change: Change) -> str:
    if change.before is None:
        return "+"
    return "-" if change.after is None else "~"


def _detail(change: Change) -> str:
    if change.before == change.after:
        return "other values"
    return " → ".join(filter(None, (change.before, change.after)))


def signature(changes: list[Change]) -> RenderableType:
    lines = (plain(f"{_sign(change)} {change.name}: {_detail(change)}", _COLOURS[_sign(change)]) for change in changes)
    return _section("Signature", "the same" if not changes else digest.counted(len(changes), "change"), *lines)


def weights(changes: list[Change], everything: bool) -> RenderableType:
    counts, lines = [], []
    for sign, verb in (("-", "removed"), ("+", "added"), ("~", "changed")):
        chosen = [change for change in changes if _sign(change) == sign]
        if chosen:
            counts.append(f"{len(chosen):,} {verb}")
        groups = digest.grouped(chosen, lambda change: change.name if everything else digest.any_layer(change.name))
        shown = groups if everything else groups[:_MOST_CHANGES]
        for group in shown:
            details = set(map(_detail, group))
            detail = details.pop() if len(details) == 1 else f"{len(details)} shapes"
            name = digest.shared_name(change.name for change in group)
            name = name if everything else tail(name, max(stdout().width - len(detail) - 10, 30))
            lines.append(repeated(f"{sign} {name}", len(group), _COLOURS[sign]) + plain(f"  {detail}", "dim"))
        lines += left_out(sum(map(len, groups[len(shown) :])), "weight")
    return _section("Weights", ", ".join(counts) or "the same", *lines)


def graph(hunks: list[list[Line]], everything: bool) -> Iterator[RenderableType]:
    """Layers that change alike are shown once."""
    yield _section("Graph", f"differs in {digest.counted(len(hunks), 'place')}" if hunks else "the same")
    groups = [[hunk] for hunk in hunks] if everything else digest.grouped(hunks, _pattern)
    shown = groups if everything else sorted(groups, key=len, reverse=True)[:_MOST_HUNKS]
    for group in (group for group in groups if group in shown):
        module = digest.shared_name(next(line.module for line in hunk if line.sign != " ") for hunk in group)
        lines = [repeated(f"@ {tail(module, stdout().width - 8) or '(top level)'}", len(group), "bold")]
        for run in digest.grouped(group[0], lambda line: line.sign):
            visible = run if everything else run[:_MOST_LINES]
            lines += [_line(line, everything) for line in visible] + left_out(len(run) - len(visible), "op")
        yield Group(*lines)
    yield from left_out(sum(len(group) for group in groups if group not in shown), "place")


def _pattern(hunk: list[Line]) -> tuple[tuple[str, ...], ...]:
    return tuple((line.sign, line.op, digest.any_layer(line.module)) for line in hunk if line.sign != " ")


def _line(line: Line, everything: bool) -> Text:
    console = stdout()
    fits = len(line.text) + 2 <= console.width
    text = plain(f"{line.sign} {line.text if fits or everything else line.brief}", _COLOURS[line.sign])
    if len(text) <= console.width:
        return text
    return Text("\n" + _HANGING_INDENT).join(text.wrap(console, console.width - len(_HANGING_INDENT)))


def _section(title: str, headline: str, *lines: Text) -> Group:
    return Group(Text.assemble((f"{title}: ", "bold"), headline), *lines)
