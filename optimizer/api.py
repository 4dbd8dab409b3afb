"""`optimize`, `preview` and `verify`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from frostfold.archive import staging, writer
from frostfold.archive.reader import read
from frostfold.checkpoint import checkpoint_files, require_data, with_checkpoint
from frostfold.errors import UnusableInput
from frostfold.evaluate import require_device
from frostfold.exported import from_exported, to_exported
from frostfold.imports import import_modules
from frostfold.journal import Journal
from frostfold.options import Options, StrPath, as_tuple, require_budget
from frostfold.planning import Plan, plan, require_known_rules
from frostfold.program import Program
from frostfold.repair import Finish, in_memory, until_verified
from frostfold.report.files import require_report_path, write_report
from frostfold.report.records import Report, Verification
from frostfold.verification.check import check

Source = StrPath | ExportedProgram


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
    report_paths = list(map(Path, as_tuple(report)))
    for path in report_paths:
        require_report_path(path)
    chosen = prepare(options)
    result = produce(source, output, chosen, lambda finish: until_verified(open_source(source, chosen), chosen, finish))
    for path in report_paths:
        write_report(result.report, path, title=None if isinstance(source, ExportedProgram) else Path(source).name)
    return result


def produce(
    source: Source, output: StrPath | None, chosen: Options, run: Callable[[Finish], tuple[Program, Plan]]
) -> Result:
    """`run` plans and verifies. The files take their names only if it returns."""
    if output is None:
        program, planned = run(in_memory)
        return Result(planned.report, lambda: program)

    path = Path(output)
    staging.require_writable(path, chosen.weights, input_files(source, chosen))
    with staging.staged(path, chosen.weights) as draft:

        def write(planned: Plan) -> Program:
            folded = planned.folded
            writer.write(folded.program, planned.graph, folded.values(), planned.state, draft, chosen.weights)
            return read(draft) if chosen.verify else folded.program

        _, planned = run(write)
    files = {str(file): file.stat().st_size for file in reversed(staging.output_files(path, chosen.weights))}
    return Result(replace(planned.report, files=files), partial(read, path.resolve()))


def preview(source: Source, **options: Any) -> Report:
    """The report that `optimize` would give, without evaluating, writing or verifying."""
    chosen = prepare(options)
    original = open_source(source, chosen)
    chosen.progress("Rewriting")
    return plan(original, chosen, Journal(chosen.skip)).report


def verify(
    a: Source,
    b: Source,
    *,
    inputs: StrPath | None = None,
    exact: bool = False,
    max_error: float | None = None,
    imports: Any = (),
) -> Verification:
    """Run both programs on inputs that suit `a`, and compare outputs and state. The result is true if they agree.

    With `max_error`, that is the relative L2 error allowed. A `b` of lower precision is held to its own budget.
    """
    require_budget(max_error, exact)
    options = prepare({"imports": imports})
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


def input_files(source: Source, options: Options) -> list[Path]:
    files = [Path(source)] if isinstance(source, (str, PathLike)) else []
    return files if options.checkpoint is None else files + checkpoint_files(Path(options.checkpoint))


def open_source(source: Source, options: Options) -> Program:
    options.progress("Reading")
    if isinstance(source, ExportedProgram):
        program = from_exported(source)
    elif isinstance(source, (str, PathLike)):
        program = read(Path(source))
    else:
        raise UnusableInput(f"Expected a path or an ExportedProgram, not a {type(source).__name__}.")
    return require_data(program if options.checkpoint is None else with_checkpoint(program, Path(options.checkpoint)))
