"""`frostfold bench`"""

from pathlib import Path
from typing import Annotated, Any, cast

from rich.table import Table
from typer import Argument, Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import Sections, show_each
from frostfold_cli.terminal import plain, running, table
from frostfold_cli.views.profile import breakdown


def bench(
    models: Annotated[list[Path], Argument(metavar="A.pt2 [B.pt2 ...]", show_default=False)],
    inputs: flags.Inputs = None,
    engine: Annotated[str, Option(metavar="auto|torch", help="torch runs torch's own ops, one by one.")] = "auto",
    seconds: Annotated[float, Option(min=0, help="How long to time each program.")] = 3.0,
    threads: Annotated[int | None, Option(min=1, help="[default: torch's own]")] = None,
    per_op: Annotated[bool, Option("--per-op", help="Also show where the time goes.")] = False,
    everything: Annotated[bool, Option("--all", help="With --per-op, list each kernel by itself.")] = False,
    imports: flags.Imports = None,
    trust_pickle: flags.TrustPickle = False,
    as_json: flags.Json = False,
    quiet: flags.NoProgress = False,
) -> None:
    """Time programs in turns, as frostfold.load runs them.

    \b
    Example:
      frostfold bench model.pt2 model.frozen.pt2 --per-op
    """
    with running(as_json, quiet) as progress:
        progress("Timing")
        results = {
            name: frostfold.bench(
                *paths,
                inputs=inputs and [given / name if (given / name).is_dir() else given for given in inputs],
                engine=cast(Any, engine),  # the library checks it
                seconds=seconds,
                threads=threads,
                per_op=per_op,
                imports=imports or (),
                trust_pickle=trust_pickle,
            )
            for name, paths in frostfold.matching_programs(*models).items()
        }

    def sections(result: frostfold.Benchmark) -> Sections:
        return _latencies(result), *(breakdown(timing, everything) for timing in result.timings if per_op)

    show_each(results, sections, as_json)


def _latencies(result: frostfold.Benchmark) -> Table:
    grid = table(f"Program ({result.threads} threads)", ">Median ms", ">10%-90%", ">Speed-up", ">Load s")
    for timing in result.timings:
        speedup = result.timings[0].median / timing.median
        spread = f"{timing.low:.2f}-{timing.high:.2f}"
        grid.add_row(
            plain(timing.name), f"{timing.median:.2f}", spread, f"{speedup:.2f}x", f"{timing.load_seconds:.2f}"
        )
    return grid
