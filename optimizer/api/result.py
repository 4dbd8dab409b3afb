"""What `optimize` and `convert` return."""

import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from torch.export import ExportedProgram

from frostfold.common.errors import UnusableInput, using_scratch_space
from frostfold.files import mapping
from frostfold.graph.program import Program
from frostfold.report.records import Report
from frostfold.serialization.exported import to_exported
from frostfold.serialization.reader import read


class WrittenProgram:
    """A program that was just written. It can be read even after other files have taken the names of its own.

    For that it keeps them open, except on Windows, where an open file cannot be replaced.
    """

    def __init__(self, files: list[Path], fingerprint: str, trust_pickle: bool, name: str | None = None) -> None:
        """`name` is the program's, if the archive has several."""
        self._name = name or ""
        self._path, self._fingerprint, self._trust_pickle = files[0].absolute(), fingerprint, trust_pickle
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        kept_open = [] if mapping.MAPPING_LOCKS_FILE else files
        self._handles = {file.absolute(): stack.enter_context(file.open("rb")) for file in kept_open}

    @mapping.releasing_files()
    def read(self) -> Program:
        """With its weights in memory."""
        if all(
            file.exists() and os.path.samestat(file.stat(), os.fstat(h.fileno())) for file, h in self._handles.items()
        ):
            return self.mapped().unmapped()
        with using_scratch_space(), tempfile.TemporaryDirectory() as folder:
            for file, handle in self._handles.items():
                handle.seek(0)
                with Path(folder, file.name).open("wb") as copy:
                    shutil.copyfileobj(handle, copy)
            return self._mapped_at(Path(folder, self._path.name)).unmapped()

    def mapped(self) -> Program:
        """For use right after it was written."""
        return self._mapped_at(self._path)

    def _mapped_at(self, path: Path) -> Program:
        changed = f"{self._path} has changed since it was written, so this result's program is gone."
        try:
            program = read(path / self._name, trust_pickle=self._trust_pickle)
        except UnusableInput as error:
            raise UnusableInput(f"{changed} {error}") from error
        if program.fingerprint != self._fingerprint:
            raise UnusableInput(changed)
        return program


@dataclass
class Result:
    """The report of a run, and its program. Nothing that later happens to a file changes the program's answers."""

    report: Report
    _made: Program | WrittenProgram = field(repr=False)
    _several: dict[str, "Result"] = field(default_factory=dict, repr=False)

    @classmethod
    def of_several(cls, results: dict[str, "Result"]) -> Self:
        first = next(iter(results.values()))
        return cls(first.report, first._made, results)

    @property
    def programs(self) -> dict[str, "Result"]:
        """The result for each program of the model, by name. `report` and `program` are those of the first."""
        return self._several or {"model": self}

    def _opened(self) -> Program:
        return self._made.mapped() if isinstance(self._made, WrittenProgram) else self._made

    @cached_property
    def program(self) -> ExportedProgram:
        """If it was written, it is read on first use. That raises if the file was overwritten in place before."""
        if isinstance(self._made, WrittenProgram):
            self._made = self._made.read()
        return to_exported(self._made)
