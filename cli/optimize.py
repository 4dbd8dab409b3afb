"""`frostfold optimize`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import STEPS, present
from frostfold_cli.terminal import running


@flags.taking(frostfold.OptimizeOptions)
def optimize(
    model: flags.Model,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT", help="[default: MODEL.frozen.pt2, or FOLDER.frozen]")
    ] = None,
    *,
    report_paths: flags.Reports = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Optimize a model, verify the result, and time it.

    \b
    Examples:
      frostfold optimize model.pt2
      frostfold optimize model.pt2 --precision int16 -o fast.pt2
      frostfold optimize model.pt2 --precision auto --inputs inputs/
      frostfold optimize model.pt2 --report report.html --report report.md
      frostfold optimize model.pt2 --keep 'classifier.*' --pin input_ids.0=1
    """
    output = output or _beside(model)
    with running(as_json, quiet, STEPS) as progress:
        result = frostfold.optimize(model, output, report=report_paths, progress=progress, **options)
    present({name: each.report for name, each in result.programs.items()}, report_paths or [], as_json, quiet)


def _beside(model: Path) -> Path:
    if model.is_dir():
        named = model if model.name not in ("", "..") else model.resolve()
        return named.parent / f"{named.name}.frozen"
    if model.parent.is_file():
        model = frostfold.path_for(model.parent, model.name)
    return model.parent / f"{model.name.removesuffix('.pt2')}.frozen.pt2"
