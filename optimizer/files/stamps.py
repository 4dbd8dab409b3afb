"""Tells whether a file is still what it was. A mapped file that is written in place changes the tensors over it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from frostfold.common.errors import UnusableInput


@dataclass(frozen=True)
class FileStamp:
    """Which file a path named at one moment, and when that file had last been written. Take it before reading."""

    path: Path
    identity: tuple[int, int]
    revision: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path) -> Self:
        path = path.absolute()
        status = path.stat()
        # A copy can set the modification time to anything, but not the change time.
        return cls(path, (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def require_not_overwritten(self) -> None:
        """A file that was removed or replaced passes, since a mapping keeps its content."""
        try:
            now = self.of(self.path)
        except OSError:
            return
        if now.identity == self.identity and now.revision != self.revision:
            raise UnusableInput(f"{self.path} changed while it was in use. Try again when nothing is writing to it.")
