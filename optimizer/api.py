"""`optimize`, `preview` and `verify`."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from frostfold.archive import staging, writer
from frostfold.archive.reader import read
from frostfold.errors import UnusableInput, VerificationFailed
from frostfold.evaluate import require_device
from frostfold.exported import from_exported, to_exported
from frostfold.imports import import_modules
from frostfold.journal import Journal
from frostfold.options import Options, StrPath
from frostfold.planning import Plan, plan, require_known_rules
from frostfold.program import Program
from frostfold.report.records import Report, Rewrite, Verification
from frostfold.tensors import clone_together
from frostfold.verification.check import check

Source = StrPath | ExportedProgram
_MOST_REPAIRS = 6


@dataclass
class Result:
    report: Report
    _open: Callable[[], Program] = field(repr=False)

    @cached_property
    def program(self) -> ExportedProgram:
        return to_exported(self._open())


def optimize(source: Source, output: StrPath | None = None, **options: Any) -> Result:
    """Fold and rewrite a program, and verify the result. Without `output`, nothing is written.

    Options have the names of the command's flags. Raises `UnusableInput` or `VerificationFailed`.
    """
    chosen = _prepare(options)
    if output is None:
        original = open_source(source, chosen)
        program, report = _until_verified(original, chosen, _in_memory)
        return Result(report, lambda: program)

    path = Path(output)
    staging.require_writable(path, chosen.weights, None if isinstance(source, ExportedProgram) else Path(source))
    original = open_source(source, chosen)
    with staging.staged(path, chosen.weights) as draft:

        def write(planned: Plan) -> Program:
            folded = planned.folded
            writer.write(folded.program, planned.graph, folded.values(), planned.state, draft, chosen.weights)
            return read(draft) if chosen.verify else folded.program

        _, report = _until_verified(original, chosen, write)
    files = {str(file): file.stat().st_size for file in reversed(staging.output_files(path, chosen.weights))}
    return Result(replace(report, files=files), partial(read, path.resolve()))


def preview(source: Source, **options: Any) -> Report:
    """The report that `optimize` would give, without evaluating, writing or verifying."""
    chosen = _prepare(options)
    original = open_source(source, chosen)
    chosen.progress("Rewriting")
    return plan(original, chosen, Journal(chosen.skip)).report


def verify(
    a: Source, b: Source, *, inputs: StrPath | None = None, exact: bool = False, imports: Any = ()
) -> Verification:
    """Run both programs on inputs that suit `a`, and compare outputs and state. The result is true if they agree."""
    options = _prepare({"imports": imports})
    return check(open_source(a, options), open_source(b, options), inputs=_path(inputs), exact=exact)


def _prepare(given: dict[str, Any]) -> Options:
    options = Options.parse(**given)
    require_known_rules(options)
    require_device(options.device)
    import_modules(options.imports)
    return options


def open_source(source: Source, options: Options) -> Program:
    options.progress("Reading")
    if isinstance(source, ExportedProgram):
        return from_exported(source)
    if not isinstance(source, (str, PathLike)):
        raise UnusableInput(f"Expected a path or an ExportedProgram, not a {type(source).__name__}.")
    return read(Path(source))


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given)


def _in_memory(planned: Plan) -> Program:
    """The program with weights of its own, so that it and its source cannot change each other."""
    program = planned.folded.program
    shared = clone_together({node: tensor for node, tensor in program.tensors.items() if node in planned.state})
    others = {node: tensor for node, tensor in program.tensors.items() if node not in shared}
    copies = {node: tensor.clone() for node, tensor in (*others.items(), *planned.folded.values())}
    return replace(program, tensors=shared | copies)


def _until_verified(original: Program, options: Options, finish: Callable[[Plan], Program]) -> tuple[Program, Report]:
    """If verification fails, find the rewrite that is to blame, leave it out and try again."""
    culprits: list[Rewrite] = []
    while True:
        options.progress("Rewriting")
        planned = plan(original, options, _journal(options, culprits))
        options.progress("Folding")
        program = finish(planned)
        if not options.verify:
            return program, planned.report
        options.progress("Verifying")
        verdict = check(original, program, inputs=_path(options.inputs), exact=options.exact)
        if verdict.passed:
            warnings = [*planned.report.warnings, *map(_left_out_warning, culprits)]
            return program, replace(planned.report, verification=verdict, warnings=warnings)
        if not verdict.could_run:
            raise VerificationFailed(f"Cannot verify: {verdict.failure}. Pass --inputs, or --no-verify to go without.")
        options.progress("Searching for the rewrite that fails")
        culprit = _bisect(original, options, culprits, planned.report.rewrites)
        if culprit is None or len(culprits) == _MOST_REPAIRS:
            raise VerificationFailed(f"Verification failed, so nothing was written: {verdict.failure}.")
        culprits.append(culprit)


def _journal(options: Options, culprits: list[Rewrite], limit: int | None = None) -> Journal:
    """A rule that is to blame twice is left out altogether."""
    blamed = [culprit.rule for culprit in culprits]
    skipped = {*options.skip, *(rule for rule in blamed if blamed.count(rule) > 1)}
    return Journal(skipped, {(culprit.rule, culprit.node) for culprit in culprits}, limit)


def _bisect(original: Program, options: Options, culprits: list[Rewrite], rewrites: list[Rewrite]) -> Rewrite | None:
    def fails(count: int) -> bool:
        program = _in_memory(plan(original, options, _journal(options, culprits, limit=count)))
        return not check(original, program, inputs=_path(options.inputs), exact=options.exact).passed

    first_failing = bisect_left(range(len(rewrites) + 1), True, key=fails)
    return rewrites[first_failing - 1] if 0 < first_failing <= len(rewrites) else None


def _left_out_warning(culprit: Rewrite) -> str:
    where = f" ({culprit.source})" if culprit.source else ""
    return f"Left out {culprit.rule} at {culprit.node}{where}: with it, the result failed verification."
