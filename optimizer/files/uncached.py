"""Writes a large file that will not be read again soon."""

import io
import os
import sys
from pathlib import Path
from typing import Any

from frostfold.common.sizes import MIB

_STRETCH = 32 * MIB


class UncachedWriter(io.BufferedWriter):
    """Drops what it has written from the page cache as it goes, which is quicker, and leaves the input cached."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._cached = 0

    def write(self, data: Any, /) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _STRETCH):
            self._cached += super().write(view[start : start + _STRETCH])
            if self._cached >= _STRETCH and sys.platform == "linux":
                self.flush()
                os.fdatasync(self.fileno())
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._cached = 0
        return len(view)
