"""The pickles in an archive. Unless they are trusted, only plain tensors are taken from them."""

import io
import pickle
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

from frostfold.common.errors import using_scratch_space
from frostfold.common.sizes import MIB
from frostfold.files import limits, mapping
from frostfold.graph.objects import cannot_unpickle


class NeedsTrust(Exception):
    """Only a full unpickling could build what it holds."""


def load(saved: memoryview, *, trusted: bool) -> Any:
    """What `torch.save` wrote. Large tensors are mapped from a scratch file."""
    # Torch maps only a file that has a name, which Windows could then not remove.
    if len(saved) < MIB or mapping.MAPPING_LOCKS_FILE:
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
            raise cannot_unpickle(error) from error
        if isinstance(error, pickle.UnpicklingError):
            raise NeedsTrust from error
        raise
