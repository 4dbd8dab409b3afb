"""`frostfold split`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import STEPS, present
from frostfold_cli.terminal import running


@flags.taking(frostfold.SplitOptions)
def split(
    model: flags.Model,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.", show_default=False)],
    fold_constructors: Annotated[bool, Option(help="Move arange and the like to the constant half.")] = True,
    *,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Write the constant graph and the main graph as two programs.

    Stock torch can run the pair on any checkpoint of the model.

    \b
    Example:
      frostfold split model.pt2 -o halves
    """
    with running(as_json, quiet, STEPS) as progress:
        programs, reports = frostfold.programs(model), {}
        for name, path in programs.items():
            folder = output / name if len(programs) > 1 else output
            halves = frostfold.split(path, folder, fold_constructors=fold_constructors, progress=progress, **options)
            reports[name] = halves.report
    present(reports, [], as_json, quiet)
