"""Turns what a caller passes for a program into a `Program` that has all of its weights."""

from os import PathLike
from pathlib import Path

from torch.export import ExportedProgram

from frostfold.common.errors import UnusableInput
from frostfold.common.options import Options, StrPath
from frostfold.files import models
from frostfold.files.container import locate
from frostfold.graph.program import Program
from frostfold.graph.scratch import Scratch
from frostfold.inspection.shared_state import written_weights
from frostfold.serialization import destination
from frostfold.serialization.checkpoint import require_data, with_checkpoint
from frostfold.serialization.exported import from_exported
from frostfold.serialization.reader import read
from frostfold.serialization.state_dicts import checkpoint_files

Source = StrPath | ExportedProgram


def open_source(source: Source, options: Options) -> Program:
    options.progress("Reading")
    if isinstance(source, ExportedProgram):
        program = from_exported(source)
    elif isinstance(source, (str, PathLike)):
        program = read(Path(source), trust_pickle=options.trust_pickle, hold=Scratch().hold)
        program.shared_state = written_weights(models.siblings(Path(source)))
    else:
        raise UnusableInput(f"Expected a path or an ExportedProgram, not a {type(source).__name__}.")
    return require_data(program if options.checkpoint is None else with_checkpoint(program, options.checkpoint))


def input_files(source: Source, options: Options) -> list[Path]:
    """All that a run reads, and so must not replace."""
    files = []
    if isinstance(source, (str, PathLike)):
        file, _ = locate(Path(source))
        files += [file, *destination.weights_of(file)]
    if options.inputs:
        files += options.inputs.files
    return files + checkpoint_files(options.checkpoint)
