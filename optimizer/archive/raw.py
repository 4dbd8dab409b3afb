"""The bytes of a program's weights, mapped without torch."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostfold.archive import layout
from frostfold.archive.container import Archive
from frostfold.errors import UnusableInput


class RawWeights:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._payloads = {
            name: (shelf.folder + payload["path_name"], payload)
            for shelf in layout.SHELVES
            for name, payload in archive.payloads(shelf).items()
        }

    @cached_property
    def sidecar(self) -> Path | None:
        """The safetensors file, if the program has no weights without it."""
        if not any(layout.EXTERNAL in member for member, _ in self._payloads.values()):
            return None
        path = layout.weights_path(self._archive.path)
        if not path.is_file():
            raise UnusableInput(f"{path} is missing. It holds the weights of {self._archive.path}.")
        return path

    def bytes_of(self, name: str, width: int) -> NDArray[np.uint8]:
        """The tensor's shape, whatever its strides, with one more axis for the `width` bytes of an element."""
        if name not in self._payloads:
            raise self._archive.error(
                "has its weights pickled, as torch 2.8 and older did. Save it again to compare it."
            )
        member, payload = self._payloads[name]
        if payload["use_pickle"]:
            return self._member(member)
        meta = payload["tensor_meta"]
        sizes, strides = ([extent["as_int"] for extent in meta[key]] for key in ("sizes", "strides"))
        if 0 in sizes or meta["device"]["type"] == "meta":
            return np.empty(0, np.uint8)
        if self.sidecar:
            header, data = self._external
            return data[slice(*header[name]["data_offsets"])].reshape(*sizes, width)
        offset, steps = meta["storage_offset"]["as_int"] * width, [*(stride * width for stride in strides), 1]
        return np.ndarray((*sizes, width), np.uint8, self._member(member), offset, steps)

    def _member(self, member: str) -> NDArray[np.uint8]:
        start = self._archive.offset(member)
        if start is None:
            return np.frombuffer(self._archive.read(member), np.uint8)
        return np.memmap(self._archive.path, np.uint8, "r", start, self._archive.info(member).file_size)

    @cached_property
    def _external(self) -> tuple[Any, NDArray[np.uint8]]:
        """The safetensors library maps bfloat16 only for torch."""
        mapped = np.memmap(str(self.sidecar), np.uint8, "r")
        end = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        header = json.loads(mapped[8:end].tobytes())
        if self._archive.provenance["weights_checksum"] not in header.get("__metadata__", {}).values():
            raise UnusableInput(f"{self.sidecar} does not hold the weights of {self._archive.path}.")
        return header, mapped[end:]
