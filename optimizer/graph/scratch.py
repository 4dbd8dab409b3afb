"""Keeps memory flat: copies that must all stay alive move to scratch files, and are mapped from there."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from frostfold.common.errors import using_scratch_space
from frostfold.common.sizes import MIB
from frostfold.graph.tensors import compact, has_data, raw_bytes

#: The bytes of such copies that one step may hold in memory.
ALLOWANCE = 192 * MIB
#: Up to this, the weights of a program that is only tried out are packed once. Beyond it, at each use.
PACKED_ALLOWANCE = 448 * MIB
# A process has a limited number of mappings.
_SMALLEST_FILE = MIB // 4


class Scratch:
    def __init__(self) -> None:
        self._room = ALLOWANCE

    def hold(self, tensor: Tensor) -> Tensor:
        """The tensor itself while the allowance lasts."""
        self._room -= tensor.nbytes
        if self._room >= 0 or tensor.nbytes < _SMALLEST_FILE or not has_data(tensor):
            return tensor
        tensor = compact(tensor)
        data = raw_bytes(tensor)
        with using_scratch_space(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "tensor")).write_bytes(data.numpy().data)
            mapped = torch.from_file(str(path), shared=False, size=len(data), dtype=torch.uint8)
        return mapped.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
