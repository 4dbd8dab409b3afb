"""`frostfold verify`"""

from pathlib import Path
from typing import Annotated

import typer

import frostfold
from frostfold_cli import flags
from frostfold_cli.terminal import FAILED, running, show, show_json
from frostfold_cli.views import results


def verify(
    a: Annotated[Path, typer.Argument(metavar="A.pt2", help="The reference.", show_default=False)],
    b: Annotated[Path, typer.Argument(metavar="B.pt2", help="The program to check against it.", show_default=False)],
    inputs: flags.Inputs = None,
    exact: Annotated[bool, typer.Option("--exact", help="Allow no rounding error.")] = False,
    max_error: Annotated[
        float | None, typer.Option(metavar="E", help="Allow this relative L2 error.  [default: B's own budget, if any]")
    ] = None,
    imports: flags.Imports = None,
    trust_pickle: flags.TrustPickle = False,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Check that two programs give the same outputs and state. Exits 1 if not.

    \b
    Example:
      frostfold verify model.pt2 model.frozen.pt2 --inputs batch.safetensors
    """
    with running(as_json, quiet) as progress:
        progress("Verifying")
        verification = frostfold.verify(
            a, b, inputs=inputs, exact=exact, max_error=max_error, imports=imports or (), trust_pickle=trust_pickle
        )
    if as_json:
        show_json(verification)
    elif not (quiet and verification.passed):
        show(results.verdict(verification))
    if not verification.passed:
        raise typer.Exit(FAILED)
