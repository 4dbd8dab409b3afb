"""`frostfold bench`"""

from pathlib import Path
from typing import Annotated, Any, cast

from rich.console import Group
from rich.text import Text
from typer import Argument, Exit, Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import Sections, show_each
from frostfold_cli.terminal import FAILED, pass_or_fail, plain, running, table
from frostfold_cli.views.profile import breakdown


def bench(
    models: Annotated[
        list[Path], Argument(metavar="MODEL", help="Each is compared with the first.", show_default=False)
    ],
    inputs: flags.Inputs = None,
    engine: Annotated[str, Option(metavar="auto|torch", help="torch runs torch's own ops, one by one.")] = "auto",
    seconds: Annotated[float, Option(metavar="S", min=0, help="How long to time each program.")] = 3.0,
    threads: Annotated[int | None, Option(metavar="N", min=1, help="Torch's own number, if not given.")] = None,
    min_speedup: Annotated[
        float | None,
        Option(metavar="X", help="Exit 1 unless the second is X times as fast as the first in stock torch."),
    ] = None,
    per_op: Annotated[bool, Option("--per-op", help="Also show where the time goes.")] = False,
    everything: Annotated[bool, Option("--all", help="With --per-op, list every kernel and op.")] = False,
    imports: flags.Imports = None,
    trust_pickle: flags.TrustPickle = False,
    as_json: flags.Json = False,
    quiet: flags.NoProgress = False,
) -> None:
    """Time programs in turns, as frostfold.load runs them.

    \b
    Examples:
      frostfold bench model.pt2 model.frozen.pt2 --min-speedup 1.5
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
                min_speedup=min_speedup,
                imports=imports or (),
                trust_pickle=trust_pickle,
            )
            for name, paths in frostfold.matching_programs(*models).items()
        }

    def sections(result: frostfold.Benchmark) -> Sections:
        breakdowns = (breakdown(timing, everything) for timing in result.timings if per_op)
        return _latencies(result), *breakdowns, _verdict(result)

    show_each(results, sections, as_json)
    if not all(result.passed for result in results.values()):
        raise Exit(FAILED)


def _verdict(result: frostfold.Benchmark) -> Text | None:
    if result.min_speedup is None:
        return None
    measured = f"--min-speedup {result.min_speedup:g}: {frostfold.speed.ratio(result.speedup)} over stock torch"
    return Text.assemble(pass_or_fail(result.passed), measured)


def _latencies(result: frostfold.Benchmark) -> Group:
    grid = table("Program", ">Median ms", ">10%-90%", ">Speed-up", ">Load s")
    for timing in result.timings:
        speedup = result.timings[0].median / timing.median
        spread = f"{timing.low:.2f}-{timing.high:.2f}"
        name = plain(timing.name + (" (stock torch)" if timing.runner == "stock" else ""))
        grid.add_row(name, f"{timing.median:.2f}", spread, frostfold.speed.ratio(speedup), f"{timing.load_seconds:.2f}")
    machine = plain(f"On {result.processor}, {frostfold.digest.counted(result.threads, 'thread')}.", "dim")
    return Group(grid, machine, *([Text(frostfold.speed.BUSY, "yellow")] if result.was_busy else []))
