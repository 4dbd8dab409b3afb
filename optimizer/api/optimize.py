"""`optimize`, `preview` and `verify`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Unpack

from torch.export import ExportedProgram

from frostfold.api.prepare import files_read, prepare
from frostfold.api.reports import reporter
from frostfold.common.option_sets import OneOrMore, OptimizeOptions
from frostfold.common.options import Options, StrPath
from frostfold.files import staging
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.pipeline.planning import Plan
from frostfold.pipeline.repair import Finish, in_memory, until_verified
from frostfold.report.records import Report
from frostfold.serialization import destination, writer
from frostfold.serialization.exported import to_exported
from frostfold.serialization.reader import read
from frostfold.serialization.sources import Source, open_source


@dataclass
class Result:
    report: Report
    _open: Callable[[], Program] = field(repr=False)

    @cached_property
    def program(self) -> ExportedProgram:
        return to_exported(self._open())


def optimize(
    source: Source,
    output: StrPath | None = None,
    *,
    report: OneOrMore[StrPath] = None,
    **options: Unpack[OptimizeOptions],
) -> Result:
    """Fold and rewrite a program, and verify the result. Without `output`, nothing is written.

    Options have the names of the command's flags. Raises `UnusableInput` or `VerificationFailed`.
    """
    chosen = prepare(options, OptimizeOptions)
    write_reports = reporter(report, source, chosen)
    result = produce(source, output, chosen, lambda finish: until_verified(open_source(source, chosen), chosen, finish))
    write_reports(result.report)
    return result


def produce(
    source: Source, output: StrPath | None, chosen: Options, run: Callable[[Finish], tuple[Program, Plan]]
) -> Result:
    """`run` plans and verifies. The files take their names only if it returns."""
    if output is None:
        program, planned = run(in_memory)
        return Result(planned.report, lambda: program)

    path, inputs = Path(output), files_read(source, chosen)
    destination.require_writable(path, chosen.weights, inputs)
    files, outdated = (
        destination.output_files(path, chosen.weights),
        destination.outdated_files(path, chosen.weights, inputs),
    )
    # Whatever pickles the output holds were in the source, where they were trusted or left unopened.
    reopen = partial(read, trust_pickle=chosen.trust_pickle or isinstance(source, ExportedProgram))
    with staging.staged_files(
        path.parent, [file.name for file in files], outdated=[file.name for file in outdated]
    ) as drafts:

        def write(planned: Plan) -> Program:
            folded = planned.folded
            writer.write(
                folded.program,
                planned.graph,
                folded.values(),
                planned.state,
                drafts / path.name,
                chosen.weights,
                will_be_read=chosen.verify,
            )
            return reopen(drafts / path.name, hold=Scratch().hold) if chosen.verify else folded.program

        _, planned = run(write)
        sizes = {str(file): (drafts / file.name).stat().st_size for file in files}
    return Result(replace(planned.report, files=sizes), partial(reopen, path.resolve()))
