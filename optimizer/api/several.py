"""`optimize` for a folder, or for an archive of several programs: all of them are written, or none."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from frostfold.api.gain import timed
from frostfold.api.output import Output
from frostfold.api.reports import ReportFiles
from frostfold.api.result import Result, WrittenProgram
from frostfold.common.errors import FrostfoldError
from frostfold.common.given_inputs import GivenInputs
from frostfold.common.options import Options
from frostfold.files import folders, layout, manifest, models, staging
from frostfold.files.container import locate, open_archive
from frostfold.files.mapping import close_unused_mappings
from frostfold.pipeline.planning import Planner
from frostfold.report.records import Report
from frostfold.serialization import destination
from frostfold.serialization.bundling import Draft, bundle
from frostfold.serialization.sources import input_files, open_source

#: Optimizes the program of this name, into this file.
_Optimize = Callable[[str, Path], Result]


def optimize_all(source: Path, output: Path | None, report_paths: list[Path], options: Options) -> Result:
    parts = models.programs(source)
    reports = {
        name: ReportFiles([models.path_for(p, name) if len(parts) > 1 else p for p in report_paths], part, options)
        for name, part in parts.items()
    }

    def options_for(name: str) -> Options:
        return replace(options, inputs=inputs_for(name, options.inputs))

    def optimize(name: str, draft: Path | None) -> Result:
        own = options_for(name)
        destination = Output(draft, parts[name], own)
        with blaming(name), reports[name].written_on_failure():
            return destination.produce(Planner(open_source(parts[name], own), own))

    if output is None:
        results = {name: optimize(name, None) for name in parts}
    elif source.is_dir():
        results = _into_folder(source, parts, output, optimize, options)
    else:
        results = _into_archive(source, parts, output, optimize, options)
    for name, part in parts.items():
        results[name] = timed(results[name], part, options_for(name))
        reports[name].write(results[name].report)
    return Result.of_several(results)


def inputs_for(name: str, inputs: GivenInputs | None) -> GivenInputs | None:
    """A folder of inputs may have a subfolder for each program."""
    if inputs is None:
        return None
    has_own = (isinstance(source, Path) and (source / name).is_dir() for source in inputs.sources)
    return GivenInputs(tuple(s / name if own else s for s, own in zip(inputs.sources, has_own, strict=True)))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except FrostfoldError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def _into_folder(
    source: Path, parts: dict[str, Path], output: Path, optimize: _Optimize, options: Options
) -> dict[str, Result]:
    folders.require_writable(output, source)
    places = {name: Path(part.name) for name, part in parts.items()}
    weights = None if options.weights == "embedded" else manifest.WEIGHTS
    with folders.staged_folder(output) as drafts:
        folders.copy_companions(source, drafts)
        reports = _write({name: drafts / place for name, place in places.items()}, weights, optimize, options)
    return {name: _result(reports[name], output / place, weights, options) for name, place in places.items()}


def _into_archive(
    source: Path, parts: dict[str, Path], output: Path, optimize: _Optimize, options: Options
) -> dict[str, Result]:
    inputs = input_files(source, options)
    destination.require_writable(output, options.weights, inputs)
    names = [file.name for file in destination.output_files(output, options.weights)]
    outdated = [file.name for file in destination.outdated_files(output, options.weights, inputs)]
    weights = None if options.weights == "embedded" else layout.weights_path(output).name
    with staging.staged_files(output.parent, names, outdated=outdated) as drafts:
        reports = _write(dict.fromkeys(parts, drafts / output.name), weights, optimize, options)
    return {name: _result(reports[name], output / name, weights, options) for name in parts}


def _write(targets: dict[str, Path], weights: str | None, optimize: _Optimize, options: Options) -> dict[str, Report]:
    """Each program is written and verified by itself. Joining them moves bytes, whose checksums stay as they were."""
    folder = next(iter(targets.values())).parent
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        drafts = [Draft(name, Path(scratch, f"{number}.pt2"), targets[name]) for number, name in enumerate(targets)]
        reports = {each.name: optimize(each.name, each.path).report for each in drafts}
        options.progress("Joining")
        bundle(drafts, folder / weights if weights else None)
        close_unused_mappings()
    return reports


def _result(report: Report, path: Path, weights: str | None, options: Options) -> Result:
    file, name = locate(path)
    files = [file, file.with_name(weights)] if weights else [file]
    with open_archive(path) as archive:
        needed = files if archive.external else [file]
        written = WrittenProgram(needed, archive.fingerprint, options.trust_pickle, name)
    return Result(replace(report, files={str(each): each.stat().st_size for each in files}), written)
