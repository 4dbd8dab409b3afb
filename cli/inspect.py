"""`frostfold inspect`"""

from typing import Annotated, Any

from rich.console import Group
from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.terminal import running, show, show_json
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
    record: object
    with running(as_json, quiet, ("Reading", "Rewriting")) as progress:
        if report and not show_folded:
            raise frostfold.UnusableInput("--report needs --show-folded.")
        if show_folded and why is not None:
            raise frostfold.UnusableInput("Pass --show-folded or --why, not both.")
        if why is not None:
            record = answer = frostfold.why(model, why, progress=progress, **options)
            sections = list(folding.explanation(answer, everything))
        elif show_folded:
            record = planned = frostfold.preview(model, report=report, progress=progress, **options)
            sections = [*folding.trees(planned, everything), *folding.near_misses(planned, everything)]
            sections.append(results.totals(planned.before, planned.after))
            if notes := [*results.warnings(planned), *results.written(report or [])]:
                sections.append(Group(*notes))
        elif options.keys() - frostfold.flags_of(frostfold.ReadOptions):
            raise frostfold.UnusableInput("The options that steer folding need --show-folded or --why.")
        else:
            record = summary = frostfold.inspect(model)
            views = contents.overview, contents.modules, contents.ops
            sections = [section for view in views if (section := view(summary, everything))]
    if as_json:
        show_json(record)
    else:
        show(*sections)
