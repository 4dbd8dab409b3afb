"""`frostfold optimize`"""

from pathlib import Path
from typing import Annotated

from typer import Option

import frostfold
from frostfold_cli import flags
from frostfold_cli.terminal import running, show, show_json, warn
from frostfold_cli.views import results

STEPS = ("Reading", "Rewriting", "Folding", "Verifying")


def optimize(
    model: flags.Model,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT.pt2", help="[default: MODEL.frozen.pt2]")
    ] = None,
    target: flags.Target = "portable",
    device: flags.Device = "cpu",
    weights: Annotated[
        str,
        flags.one_of("both", "embedded", "external", help="Store weights in the .pt2, in a .safetensors, or in both."),
    ] = "both",
    checkpoint: flags.Checkpoint = None,
    precision: flags.Precision = "original",
    max_error: flags.MaxError = None,
    observer: Annotated[str, flags.one_of("minmax", "clipping", help="How static int8 ranges are found.")] = "minmax",
    exact: flags.Exact = False,
    skip: flags.Skip = None,
    keep: flags.Keep = None,
    max_growth: flags.MaxGrowth = None,
    pin: flags.Pin = None,
    fuse: Annotated[
        list[str] | None, Option(metavar="KIND=OP,OP", help="Gather these ops into groups of a kind. Repeatable.")
    ] = None,
    imports: flags.Imports = None,
    trust_pickle: flags.TrustPickle = False,
    inputs: flags.Inputs = None,
    no_verify: flags.NoVerify = False,
    report_paths: flags.Reports = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Fold and rewrite a program, verify it and write it.

    \b
    Examples:
      frostfold optimize model.pt2
      frostfold optimize model.pt2 --target cpu -o fast.pt2
      frostfold optimize model.pt2 --target cpu --precision auto --max-error 0.05 --inputs inputs/
      frostfold optimize model.pt2 --report report.html --report report.md
      frostfold optimize model.pt2 --keep 'classifier.*' --pin input_ids.0=1
    """
    with running(as_json, quiet, STEPS) as progress:
        report = frostfold.optimize(
            model,
            output or model.parent / f"{model.name.removesuffix('.pt2')}.frozen.pt2",
            target=target,
            device=device,
            weights=weights,
            checkpoint=checkpoint,
            precision=precision,
            max_error=max_error,
            observer=observer,
            exact=exact,
            skip=skip,
            keep=keep,
            max_growth=max_growth,
            pin=pin,
            fuse=fuse,
            imports=imports,
            trust_pickle=trust_pickle,
            inputs=inputs,
            verify=not no_verify,
            report=report_paths,
            progress=progress,
        ).report
    present(report, report_paths or [], as_json, quiet)


def present(report: frostfold.Report, report_paths: list[Path], as_json: bool, quiet: bool) -> None:
    if as_json:
        show_json(report)
    elif quiet:
        warn(report.warnings)
    else:
        totals = results.totals(report.before, report.after)
        show(
            totals,
            results.changes(report),
            results.kernels(report),
            results.precisions(report),
            results.outcome(report, report_paths),
        )
