"""Assembles the commands."""

import gc
import signal
import sys
import traceback
from typing import Annotated

import typer

import frostfold
from frostfold_cli.bench import bench
from frostfold_cli.check import check
from frostfold_cli.diff import diff
from frostfold_cli.export import export
from frostfold_cli.inspect import inspect
from frostfold_cli.optimize import optimize
from frostfold_cli.split import split
from frostfold_cli.terminal import CRASHED, show_json, tolerate_any_encoding
from frostfold_cli.verify import verify

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (export, optimize, inspect, verify, diff, check, bench, split):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"frostfold {frostfold.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Optimize torch.export programs: a .pt2 in, a smaller, faster, verified .pt2 out.

    \b
    Examples:
      frostfold export google-bert/bert-base-uncased -o bert
      frostfold optimize model.pt2 --report report.html
      frostfold inspect model.pt2 --show-folded
      frostfold check model.frozen.pt2 --frozen --forbid batch_norm

    Exit codes: 0 done, 1 a verification or check failed, 2 bad usage or unusable input, 3 a bug in frostfold.
    """


def main() -> None:
    # Importing torch and building graphs make millions of objects that all stay alive, and each collection scans them.
    gc.set_threshold(1_000_000)
    tolerate_any_encoding()
    # What `kill` and CI runners send. Exiting by an exception removes the drafts.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except Exception as error:
        # Python's own exit code, 1, would tell a CI script that a check had been made and had failed.
        traceback.print_exc()
        print("frostfold: this is a bug in frostfold. Please report it, with the lines above.", file=sys.stderr)
        if "--json" in sys.argv:
            show_json(frostfold.Failure(f"This is a bug in frostfold: {error!r}"))
        sys.exit(CRASHED)
    finally:
        gc.freeze()  # spares the collection at exit
