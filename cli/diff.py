"""`frostfold diff`"""

from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import Sections, show_each
from frostfold_cli.terminal import running
from frostfold_cli.views import differences, results


def diff(
    a: Annotated[Path, Argument(metavar="A.pt2", help="The program before.", show_default=False)],
    b: Annotated[Path, Argument(metavar="B.pt2", help="The program after.", show_default=False)],
    everything: flags.All = False,
    as_json: flags.Json = False,
    quiet: flags.NoProgress = False,
) -> None:
    """Show how two programs differ: signature, ops, weights and graph.

    \b
    Examples:
      frostfold diff model.pt2 model.frozen.pt2
      frostfold diff old.pt2 new.pt2 --json | jq -e .identical
    """
    with running(as_json, quiet) as progress:
        progress("Comparing")
        found = {name: frostfold.diff(*pair) for name, pair in frostfold.matching_programs(a, b).items()}
    show_each(found, lambda difference: _sections(difference, everything), as_json)


def _sections(difference: frostfold.Difference, everything: bool) -> Sections:
    if difference.identical:
        return [Text("No differences in signature, graph or weights.")]
    return [
        results.totals(difference.before, difference.after),
        results.ops(difference.before, difference.after, everything),
        differences.signature(difference.signature),
        differences.weights(difference.weights, everything),
        *differences.graph(difference.hunks, everything),
    ]
