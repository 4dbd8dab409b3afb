"""`frostfold inspect`"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from rich.console import Group
from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.presenting import Sections, report_files, show_each
from frostfold_cli.terminal import running
from frostfold_cli.views import contents, folding, results


@flags.taking(frostfold.PreviewOptions)
def inspect(
    model: flags.Model,
    show_folded: Annotated[
        bool, Option("--show-folded", help="Show what optimize would fold with the options below, and what not.")
    ] = False,
    why: Annotated[
        str | None, Option(metavar="NAME", help="Trace a node, weight or module to what keeps it from folding.")
    ] = None,
    everything: flags.All = False,
    *,
    report: flags.Reports = None,
    as_json: flags.Json = False,
    quiet: flags.NoProgress = False,
    **options: Any,
) -> None:
    """Summarise a program, or show what would fold and why. Changes nothing.

    \b
    Examples:
      frostfold inspect model.pt2
      frostfold inspect model.pt2 --show-folded
      frostfold inspect model.pt2 --why encoder.layers.0.norm
    """
    records: dict[str, Any]
    view: Callable[[Any], Sections]
    written: list[Path] = []
    with running(as_json, quiet, ("Reading", "Rewriting")) as progress:
        if report and not show_folded:
            raise frostfold.UnusableInput("--report needs --show-folded.")
        if show_folded and why is not None:
            raise frostfold.UnusableInput("Pass --show-folded or --why, not both.")
        if why is not None:
            records = {why: frostfold.why(model, why, progress=progress, **options)}
            view = partial(folding.explanation, everything=everything)
        elif show_folded:
            programs = frostfold.programs(model)
            pages = report_files(report or [], programs)
            records = {
                name: frostfold.preview(path, report=pages[name], progress=progress, **options)
                for name, path in programs.items()
            }
            view, written = partial(_plan, everything=everything), [page for each in pages.values() for page in each]
        elif options.keys() - frostfold.flags_of(frostfold.ReadOptions):
            raise frostfold.UnusableInput("The options that steer folding need --show-folded or --why.")
        else:
            records = {name: frostfold.inspect(path) for name, path in frostfold.programs(model).items()}
            view = partial(_summary, everything=everything)
    show_each(records, view, as_json, [Group(*results.written(written))] if written else [])


def _plan(planned: frostfold.Report, everything: bool) -> Sections:
    return [
        *folding.trees(planned, everything),
        *folding.near_misses(planned, everything),
        results.totals(planned.before, planned.after),
        Group(*results.warnings(planned)) if planned.warnings else None,
    ]


def _summary(summary: frostfold.Inspection, everything: bool) -> Sections:
    return [view(summary, everything) for view in (contents.overview, contents.modules, contents.ops)]
