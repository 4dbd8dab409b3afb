"""Output for people and for scripts: results on stdout, progress and errors on stderr."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

import frostfold

FAILED, UNUSABLE = 1, 2


def plain(text: object, style: str = "") -> Text:
    """Text from a model is never read as markup, and its control characters never reach the terminal."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)), style)


def table(*headers: str) -> Table:
    """A header that starts with `>` is aligned right."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        is_number = header.startswith(">")
        grid.add_column(
            header.removeprefix(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    return grid


def show(*sections: RenderableType | None) -> None:
    console = Console(highlight=False)
    for position, section in enumerate(filter(None, sections)):
        if position:
            console.print()
        console.print(section, soft_wrap=isinstance(section, Text) and not console.is_terminal)


def show_json(record: Any) -> None:
    print(json.dumps(frostfold.to_json(record), indent=2))


@contextmanager
def running(as_json: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step on a terminal. Turns frostfold's errors into exit codes."""
    console = Console(stderr=True, highlight=False)
    try:
        with console.status("Starting") as status:
            yield lambda step: status.update(step)
    except frostfold.FrostfoldError as error:
        console.print(Text("error: ", "bold red") + plain(error), soft_wrap=True)
        if as_json:
            show_json(frostfold.Failure(str(error)))
        raise typer.Exit(FAILED if isinstance(error, frostfold.VerificationFailed) else UNUSABLE) from None
