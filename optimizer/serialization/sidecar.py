"""The `.safetensors` file beside a program. Written here because the library needs all tensors in memory at once."""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from frostfold.files.layout import ALIGNMENT, PAIRING_KEY, SAFETENSORS_METADATA, safetensors_key
from frostfold.files.raw_weights import pairing_checksum
from frostfold.graph.tensors import raw_bytes

_DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
}


def _storable(tensor: Tensor) -> Tensor:
    """The format has no complex128 or complex32, so those are stored as pairs of floats."""
    return torch.view_as_real(tensor) if tensor.is_complex() and tensor.dtype not in _DTYPE_CODES else tensor


def _dtype_code(dtype: torch.dtype) -> str:
    if dtype in _DTYPE_CODES:
        return _DTYPE_CODES[dtype]
    bits = dtype.itemsize * 8
    if dtype.is_floating_point:
        return f"F{bits}"
    return f"I{bits}" if dtype.is_signed else f"U{bits}"


class SidecarWriter:
    """Writes a safetensors file whose shapes and dtypes are known, taking its tensors one at a time, in any order."""

    def __init__(self, file: BinaryIO, blanks: Mapping[str, Tensor]) -> None:
        self._file = file
        self._crcs: dict[str, int] = {}
        self._entries: dict[str, object] = {}
        self._starts: dict[str, int] = {}
        end = 0
        # The format allows no padding, so tensors whose sizes keep the next one aligned come first.
        for name in sorted(blanks, key=lambda name: -math.gcd(ALIGNMENT, blanks[name].nbytes)):
            blank = _storable(blanks[name])
            self._starts[name], end = end, end + blank.nbytes
            span = [self._starts[name], end]
            entry = {"dtype": _dtype_code(blank.dtype), "shape": list(blank.shape), "data_offsets": span}
            self._entries[safetensors_key(name)] = entry
        self._data_start = len(self._header())

    def _header(self) -> bytes:
        metadata = {PAIRING_KEY: pairing_checksum(self._crcs.items())}
        text = json.dumps({SAFETENSORS_METADATA: metadata, **self._entries}).encode()
        text += b" " * (-(len(text) + 8) % ALIGNMENT)
        return struct.pack("<Q", len(text)) + text

    def add(self, name: str, tensor: Tensor) -> None:
        data = raw_bytes(tensor.contiguous()).numpy().data
        self._file.seek(self._data_start + self._starts[name])
        self._file.write(data)
        self._crcs[name] = zlib.crc32(data)

    def finish(self) -> str:
        """Returns the checksum that pairs this file with its graph."""
        self._file.seek(0)
        self._file.write(self._header())
        return pairing_checksum(self._crcs.items())


def pairing_of(path: Path) -> str | None:
    """The checksum that pairs a file with its program. None unless frostfold wrote it."""
    try:
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (SafetensorError, OSError):
        return None
    return metadata.get(PAIRING_KEY)
