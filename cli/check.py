"""`frostfold check`"""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.text import Text
from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.terminal import FAILED, indented, left_out, pass_or_fail, plain, running, show, show_json

_MOST_BREACHES = 12


@flags.taking(frostfold.CheckOptions)
def check(
    model: flags.Model,
    frozen: Annotated[bool, Option("--frozen", help="Nothing may be left to fold or rewrite.")] = False,
    forbid: Annotated[
        list[str] | None, Option(metavar="OP", help="An op that must not appear, in any spelling. Repeatable.")
    ] = None,
    max_size: Annotated[str | None, Option(metavar="SIZE", help="The most that the program may take on disk.")] = None,
    max_ops: Annotated[int | None, Option(metavar="N", min=0, help="The most ops that it may have.")] = None,
    everything: flags.All = False,
    *,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Hold a program to limits. Lists the breaches, and exits 1 if there is one.

    With --frozen, repeat any --exact, --skip, --keep or --max-growth that optimize was given.

    \b
    Examples:
      frostfold check model.frozen.pt2 --frozen --forbid batch_norm
      frostfold check model.frozen.pt2 --max-size 100MB --max-ops 500
    """
    with running(as_json, quiet) as progress:
        progress("Checking")
        result = frostfold.check(
            model, frozen=frozen, forbid=forbid or (), max_size=max_size, max_ops=max_ops, progress=progress, **options
        )
    if as_json:
        show_json(result)
    elif not (quiet and result.passed):
        show(Group(*_gates(result, quiet, everything)))
    if not result.passed:
        raise typer.Exit(FAILED)


def _gates(result: frostfold.Check, quiet: bool, everything: bool) -> Iterator[RenderableType]:
    for gate in result.gates:
        if gate.breaches or not quiet:
            yield Text.assemble(pass_or_fail(not gate.breaches), plain(gate.name))
            shown = gate.breaches if everything else gate.breaches[:_MOST_BREACHES]
            lines = [*map(plain, shown), *left_out(len(gate.breaches) - len(shown), "line")]
            yield from (indented(line, 6) for line in lines)
