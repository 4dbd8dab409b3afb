"""The pickles in an archive. Unless they are trusted, only plain tensors are taken from them."""

import io
import pickle
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from frostfold.archive import limits
from frostfold.errors import UnusableInput, first_line, using_scratch_space
from frostfold.sizes import MIB

_SCRIPT_OBJECT, _OPAQUE_OBJECT = "custom_obj_", "opaque_obj_"


class NeedsTrust(Exception):
    """Only a full unpickling could build what it holds."""


@dataclass(frozen=True)
class PickledObject:
    """An argument of custom ops that is not a tensor. It may have state, so each run opens one of its own."""

    prefix: str  # of its member's name, by which torch tells the two kinds apart
    content: bytes

    @classmethod
    def of(cls, value: Any) -> "PickledObject":
        if isinstance(value, torch.ScriptObject):
            return cls(_SCRIPT_OBJECT, torch._C._pickle_save(value))
        return cls(_OPAQUE_OBJECT, pickle.dumps(value))

    @classmethod
    def in_member(cls, member: str, content: memoryview) -> "PickledObject":
        return cls(_SCRIPT_OBJECT if _SCRIPT_OBJECT in member else _OPAQUE_OBJECT, bytes(content))

    def open(self) -> Any:
        unpickle = pickle.loads if self.prefix == _OPAQUE_OBJECT else torch._C._pickle_load_obj
        try:
            return unpickle(self.content)
        except Exception as error:
            raise _cannot_unpickle(error) from error


def load(saved: memoryview, *, trusted: bool) -> Any:
    """What `torch.save` wrote. Large tensors are mapped from a scratch file."""
    if len(saved) < MIB:
        return _load(io.BytesIO(saved), trusted)
    with using_scratch_space(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (copy := Path(folder, "saved")).write_bytes(saved)
        return _load(copy, trusted)


def _load(source: Path | io.BytesIO, trusted: bool) -> Any:
    with zipfile.ZipFile(source) as inner:
        members = inner.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise limits.Exceeded("has an archive that is compressed inside it")
    if isinstance(source, io.BytesIO):
        source.seek(0)
    try:
        return torch.load(source, weights_only=not trusted, map_location="cpu", mmap=isinstance(source, Path))
    except Exception as error:
        if trusted:
            raise _cannot_unpickle(error) from error
        if isinstance(error, pickle.UnpicklingError):
            raise NeedsTrust from error
        raise


def _cannot_unpickle(error: Exception) -> UnusableInput:
    return UnusableInput(
        f"A pickled object cannot be opened: {first_line(error)}. Install the package that made it, or pass --import."
    )
