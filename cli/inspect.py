"""`frostfold inspect`"""

from typing import Annotated

from typer import Option

import frostfold
from frostfold_cli import flags, views
from frostfold_cli.terminal import running, show, show_json


def inspect(
    model: flags.Model,
    show_folded: Annotated[
        bool, Option("--show-folded", help="List what optimize would fold with the options below, and what not.")
    ] = False,
    target: flags.Target = "portable",
    exact: flags.Exact = False,
    skip: flags.Skip = None,
    keep: flags.Keep = None,
    max_growth: flags.MaxGrowth = None,
    pin: flags.Pin = None,
    imports: flags.Imports = None,
    as_json: flags.Json = False,
) -> None:
    """Summarise a program, or show what would fold. Writes nothing.

    \b
    Examples:
      frostfold inspect model.pt2
      frostfold inspect model.pt2 --show-folded
    """
    options = {"skip": skip, "keep": keep, "max_growth": max_growth, "pin": pin, "exact": exact or None}
    with running(as_json) as progress:
        if show_folded:
            report = frostfold.preview(model, target=target, imports=imports, progress=progress, **options)
        elif target != "portable" or any(options.values()):
            raise frostfold.UnusableInput("The options that steer folding need --show-folded.")
        else:
            summary = frostfold.inspect(model)
    if as_json:
        show_json(report if show_folded else summary)
    elif show_folded:
        show(views.folded(report), views.near_misses(report), views.totals(report), views.warnings(report))
    else:
        show(views.signature(summary), views.contents(summary))
