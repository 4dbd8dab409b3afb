"""Where `optimize` and `convert` put their program: in memory, or in files that take their names once verified."""

from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram

from frostfold.api.result import Result, WrittenProgram
from frostfold.common.errors import UnusableInput
from frostfold.common.options import Options, StrPath
from frostfold.files import staging
from frostfold.files.container import open_archive
from frostfold.pipeline.bisection import Repairs
from frostfold.pipeline.planning import Planner
from frostfold.pipeline.repair import plan_and_verify, repairs_before_lowering
from frostfold.pipeline.sinks import InMemory, ToFile
from frostfold.serialization import destination
from frostfold.serialization.sources import Source, input_files


class Output:
    """Making one checks the destination, so that a mistake costs no time."""

    def __init__(self, path: StrPath | None, source: Source, options: Options) -> None:
        self._path = None if path is None else Path(path)
        # Whatever pickles the output holds were in the source, where they were trusted or left unopened.
        self._trust_pickle = options.trust_pickle or isinstance(source, ExportedProgram)
        self._inputs = input_files(source, options)
        if self._path is not None:
            destination.require_writable(self._path, options.weights, self._inputs)
        elif options.weights == "external":
            raise UnusableInput("weights='external' needs an output file. Without one, nothing is written.")

    def produce(self, planner: Planner, repairs: Repairs | None = None) -> Result:
        """`repairs` are those that the rewrites need, if they have been verified in the original precision already."""
        path, options = self._path, planner.options
        if path is None:
            program, plan = plan_and_verify(planner, InMemory(), repairs or repairs_before_lowering(planner))
            return Result(plan.report, program)

        files = destination.output_files(path, options.weights)
        outdated = [file.name for file in destination.outdated_files(path, options.weights, self._inputs)]
        with staging.staged_files(path.parent, [file.name for file in files], outdated=outdated) as drafts:
            sink = ToFile(drafts / path.name, options.weights, self._trust_pickle, options.verify)
            # The program is mapped from the draft, and so must not be kept until the draft is renamed.
            report = plan_and_verify(planner, sink, repairs or repairs_before_lowering(planner))[1].report
            sizes = {str(file): (drafts / file.name).stat().st_size for file in files}
            with open_archive(sink.path) as archive:
                fingerprint = archive.fingerprint
        needed = files if options.weights == "external" else [path]
        return Result(replace(report, files=sizes), WrittenProgram(needed, fingerprint, self._trust_pickle))
