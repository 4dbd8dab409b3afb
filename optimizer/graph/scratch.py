"""Keeps memory flat: copies that must all stay alive move to scratch files, and are mapped from there."""

import mmap
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

from frostfold.common.errors import using_scratch_space
from frostfold.common.sizes import MIB
from frostfold.files.layout import ALIGNMENT
from frostfold.graph.tensors import compact, has_data, raw_bytes

#: The bytes of such copies that one step may hold in memory.
ALLOWANCE = 192 * MIB
# Smaller tensors are not worth a write.
_SMALLEST_FILE = MIB // 4


class Scratch:
    """Holds the copies of one step: the first in memory, and the rest in temporary files.

    The files have no names to remove, so they go with the last tensor over them, however the process ends.
    """

    def __init__(self) -> None:
        self._room = ALLOWANCE
        self._file: IO[bytes] | None = None
        self._mapped = memoryview(b"")

    def hold(self, tensor: Tensor) -> Tensor:
        """The tensor itself while the allowance lasts."""
        self._room -= tensor.nbytes
        if self._room >= 0 or not tensor.numel() or tensor.nbytes < _SMALLEST_FILE or not has_data(tensor):
            return tensor
        tensor = compact(tensor)
        with using_scratch_space():
            stored = self._append(raw_bytes(tensor).numpy().data)
        return torch.frombuffer(stored, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def _append(self, data: memoryview) -> memoryview:
        if self._file is None or self._file.tell() + len(data) > len(self._mapped):
            # Each mapping holds a file descriptor, so each file is as large as all that is held so far.
            size = max(len(data), -self._room)
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(size)
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), size))
        start = self._file.tell()
        # Not through the mapping, where a full disk would end the process.
        self._file.write(data)
        self._file.seek(-len(data) % ALIGNMENT, 1)
        self._file.flush()
        return self._mapped[start : start + len(data)]
