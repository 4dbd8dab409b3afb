"""`frostfold export`"""

from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Argument, Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.terminal import running, show, show_json
from frostfold_cli.views import results


def export(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A hub name, a model's folder, or FILE.py:FUNCTION.", show_default=False)
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT", help="A folder, or a .pt2 for a function.", show_default=False)
    ],
    task: Annotated[
        str | None, Option(metavar="TASK", help="A task of transformers' pipeline.  [default: the model's own]")
    ] = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Export a transformers model, or a module of your own.

    \b
    Examples:
      frostfold export HuggingFaceTB/SmolLM2-135M-Instruct -o smollm
      frostfold export google-bert/bert-base-uncased --task feature-extraction -o bert
      frostfold export models.py:classifier -o classifier.pt2
    """
    file, _, function = source.rpartition(":")
    with running(as_json, quiet, ("Reading", "Exporting", "Verifying")) as progress:
        if source.endswith(".py"):
            raise frostfold.UnusableInput(f"Name the function that builds the model, as in {source}:FUNCTION.")
        if not file.endswith(".py"):
            files = frostfold.hf.export(source, output, task=task, progress=progress)
        elif task is None:
            progress("Exporting")
            files = [frostfold.export_function(file, function, output)]
        else:
            raise frostfold.UnusableInput("--task is for a transformers model, not for a function.")
    if as_json:
        show_json(frostfold.Exported({str(path): path.stat().st_size for path in files}))
    elif not quiet:
        show(Group(*results.written(files)))
