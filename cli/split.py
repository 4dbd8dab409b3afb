"""`frostfold split`"""

from pathlib import Path
from typing import Annotated

from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.optimize import STEPS, present
from frostfold_cli.terminal import running


def split(
    model: flags.Model,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.", show_default=False)],
    fold_constructors: Annotated[bool, Option(help="Move arange and the like to the constant half.")] = True,
    device: flags.Device = "cpu",
    checkpoint: flags.Checkpoint = None,
    exact: flags.Exact = False,
    skip: flags.Skip = None,
    keep: flags.Keep = None,
    max_growth: flags.MaxGrowth = None,
    pin: flags.Pin = None,
    imports: flags.Imports = None,
    trust_pickle: flags.TrustPickle = False,
    inputs: flags.Inputs = None,
    no_verify: flags.NoVerify = False,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Write the constant graph and the main graph as two programs.

    Stock torch can run the pair on any checkpoint of the model.

    \b
    Example:
      frostfold split model.pt2 -o halves
    """
    with running(as_json, quiet, STEPS) as progress:
        report = frostfold.split(
            model,
            output,
            fold_constructors=fold_constructors,
            device=device,
            checkpoint=checkpoint,
            exact=exact,
            skip=skip,
            keep=keep,
            max_growth=max_growth,
            pin=pin,
            imports=imports,
            trust_pickle=trust_pickle,
            inputs=inputs,
            verify=not no_verify,
            progress=progress,
        ).report
    present(report, [], as_json, quiet)
