"""`optimize`, `preview` and `verify`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from frostfold.archive import destination, staging, writer
from frostfold.archive.reader import read
from frostfold.evaluate import require_device
from frostfold.exported import to_exported
from frostfold.imports import import_modules
from frostfold.journal import Journal
from frostfold.options import Options, StrPath, as_tuple, require_budget
from frostfold.planning import Plan, plan, require_known_rules
from frostfold.program import Program
from frostfold.repair import Finish, in_memory, until_verified
from frostfold.report.files import require_report_path, write_report
from frostfold.report.records import Report, Verification
from frostfold.scratch import Scratch
from frostfold.sources import Source, input_files, open_source
from frostfold.verification.check import check


@dataclass
class Result:
    report: Report
    _open: Callable[[], Program] = field(repr=False)

    @cached_property
    def program(self) -> ExportedProgram:
        return to_exported(self._open())


def optimize(source: Source, output: StrPath | None = None, *, report: Any = (), **options: Any) -> Result:
    """Fold and rewrite a program, and verify the result. Without `output`, nothing is written.

    Options have the names of the command's flags. Raises `UnusableInput` or `VerificationFailed`.
    """
    chosen = prepare(options)
    write_reports = _reporter(report, source, chosen)
    result = produce(source, output, chosen, lambda finish: until_verified(open_source(source, chosen), chosen, finish))
    write_reports(result.report)
    return result


def _reporter(paths: Any, source: Source, options: Options) -> Callable[[Report], None]:
    """The paths are checked before the work starts, so that a typo costs no time."""
    files = list(map(Path, as_tuple(paths or ())))
    for file in files:
        require_report_path(file)
    destination.require_apart(files, input_files(source, options))

    def write(report: Report) -> None:
        for file in files:
            write_report(report, file, title=None if isinstance(source, ExportedProgram) else Path(source).name)

    return write


def produce(
    source: Source, output: StrPath | None, chosen: Options, run: Callable[[Finish], tuple[Program, Plan]]
) -> Result:
    """`run` plans and verifies. The files take their names only if it returns."""
    if output is None:
        program, planned = run(in_memory)
        return Result(planned.report, lambda: program)

    path, inputs = Path(output), input_files(source, chosen)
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


def preview(source: Source, *, report: Any = (), **options: Any) -> Report:
    """The report that `optimize` would give, without evaluating, verifying or writing the program."""
    chosen = prepare(options)
    write_reports, original = _reporter(report, source, chosen), open_source(source, chosen)
    chosen.progress("Rewriting")
    write_reports(planned := plan(original, chosen, Journal(chosen.skip)).report)
    return planned


def verify(
    a: Source,
    b: Source,
    *,
    inputs: StrPath | None = None,
    exact: bool = False,
    max_error: float | None = None,
    imports: Any = (),
    trust_pickle: bool = False,
) -> Verification:
    """Run both programs on inputs that suit `a`, and compare outputs and state. The result is true if they agree.

    With `max_error`, that is the relative L2 error allowed. A `b` of lower precision is held to its own budget.
    """
    require_budget(max_error, exact)
    options = prepare({"imports": imports, "trust_pickle": trust_pickle})
    original, candidate = open_source(a, options), open_source(b, options)
    recorded = None if exact else candidate.provenance.get("options", {}).get("max_error")
    return check(original, candidate, inputs=inputs, exact=exact, budget=max_error or recorded)


def prepare(given: dict[str, Any]) -> Options:
    options = Options.parse(**given)
    imported = (rule for module in import_modules(options.imports) for rule in getattr(module, "FROSTFOLD_RULES", ()))
    options = replace(options, rules=(*options.rules, *imported))
    require_known_rules(options)
    require_device(options.device)
    return options
