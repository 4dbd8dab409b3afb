"""Output for people and for scripts: results on stdout, progress and errors on stderr."""

import codecs
import io
import json
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, Progress, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

import frostfold

FAILED, UNUSABLE, CRASHED = 1, 2, 3
#: How often a run says that it is alive, where there is no terminal for a bar.
HEARTBEAT_SECONDS = 15
_IN_ASCII = str.maketrans({"→": "->", "←": "<-", "…": "...", "·": ".", "─": "-", "│": "|", "├": "+", "└": "`"})


def tolerate_any_encoding() -> None:
    """Where a stream cannot take a character, as a Windows pipe cannot, it gets ASCII for it, or an escape."""

    def in_ascii(error: Any) -> tuple[str, int]:
        refused: str = error.object[error.start : error.end]
        return refused.translate(_IN_ASCII).encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("frostfold", in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="frostfold")


def plain(text: object, style: str = "") -> Text:
    """Text from a model is never read as markup, and its control characters never reach the terminal."""
    return Text(frostfold.digest.printable(text), style, overflow="fold")


def repeated(name: str, count: int, style: str = "") -> Text:
    return Text.assemble(plain(name, style), (frostfold.digest.times(count), "cyan"), overflow="fold")


def pass_or_fail(passed: bool) -> tuple[str, str]:
    return ("pass  ", "green") if passed else ("FAIL  ", "bold red")


def tail(name: str, width: int) -> str:
    """Cuts a dotted name from the left, where layers are most alike."""
    if len(name) <= width:
        return name
    end = name[-max(width - 1, 1) :]
    return "…" + (end.partition(".")[2] or end)


def indented(content: RenderableType, by: int = 2) -> Padding:
    return Padding(content, (0, 0, 0, by))


def left_out(count: int, noun: str) -> list[Text]:
    """The line that says how many more there are, if there are any."""
    if count <= 0:
        return []
    return [Text(f"… {frostfold.digest.counted(count, f'more {noun}')}; see --all", "dim")]


def table(*headers: str) -> Table:
    """A header that starts with `>` is aligned right."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        is_number = header.startswith(">")
        grid.add_column(
            header.removeprefix(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    return grid


def stdout() -> Console:
    return Console(highlight=False)


def show(*sections: RenderableType | None) -> None:
    """Prints the sections with an empty line between them."""
    console = stdout()
    if rendered := [_rendered(section, console) for section in sections if section]:
        console.print(Text("\n\n").join(rendered), soft_wrap=True)


def _rendered(section: RenderableType, console: Console) -> Text:
    """Without the spaces that Rich pads a table's lines with, which a pipe or a narrower window would show."""
    lines = []
    for segments in Segment.split_lines(console.render(section)):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        lines.append(line)
    return Text("\n").join(lines)


def show_json(record: Any) -> None:
    print(json.dumps(frostfold.to_json(record), indent=2))


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        _complain("warning", "bold yellow", warning)


def _complain(label: str, style: str, message: object) -> None:
    Console(stderr=True, highlight=False).print(Text.assemble((f"{label}: ", style), plain(message)), soft_wrap=True)


@contextmanager
def _heartbeat(task: Task) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            print(f"frostfold: {task.description}, after {task.elapsed:.0f} s", file=sys.stderr, flush=True)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def running(as_json: bool, quiet: bool, steps: Sequence[str] = ()) -> Iterator[Callable[[str], None]]:
    """Yields a function that takes each step's name, for a bar or a log. Turns frostfold's errors into exit codes."""
    console = Console(stderr=True)
    spinner = SpinnerColumn("line" if console.options.ascii_only else "dots")
    columns = spinner, TextColumn("{task.description:<14}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("Starting", total=len(steps) + 1 if steps else None)

    def advance(step: str) -> None:
        bar.update(task, description=step, completed=steps.index(step) + 1 if step in steps else None)

    try:
        with nullcontext() if quiet else bar if console.is_interactive else _heartbeat(bar.tasks[0]):
            yield advance
    except (frostfold.FrostfoldError, OSError) as error:
        _complain("error", "bold red", error)
        if as_json:
            show_json(frostfold.Failure(str(error)))
        raise typer.Exit(FAILED if isinstance(error, frostfold.VerificationFailed) else UNUSABLE) from None
