"""Reads a file of inputs, without running any code from it."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.given_inputs import SUFFIXES
from frostfold.files.layout import LFS_POINTER

_HOW_TO_SAVE = f"Save the tensors that the program takes as {', '.join(SUFFIXES[:3])} or .pt."
_OTHER_KINDS = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"GIF8": "a GIF image",
    b"RIFF": "a WAV, AVI or WebP file",
    b"fLaC": "a FLAC recording",
    b"ID3": "an MP3 recording",
    b"OggS": "an Ogg recording",
    b"\x89HDF": "an HDF5 file",
    b"PAR1": "a Parquet table",
    b"\x1f\x8b": "a gzip archive",
}


def read_input_file(path: Path) -> Any:
    """What the file holds: a tensor or array, or a dict, tuple or list of them. Its content tells its format."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UnusableInput(f"--inputs: cannot read {path}: {error.strerror}.") from error
    try:
        return _read(path, start)
    except UnusableInput:
        raise
    except pickle.UnpicklingError as error:
        raise _wrong_file(path, "a pickle of more than plain tensors, and opening it could run code") from error
    except Exception as error:  # each library has errors of its own for a damaged file
        raise UnusableInput(f"--inputs: cannot read {path}: {first_line(error)}") from error


def _read(path: Path, start: bytes) -> Any:
    if start.startswith(LFS_POINTER):
        raise UnusableInput(f"--inputs: {path} is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
    if start.startswith(b"\x93NUMPY"):
        return np.load(path, allow_pickle=False)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(path)
    # A safetensors file starts with the length of its JSON header, which is far below 4 GiB.
    if start[4:9] == b"\0\0\0\0{":
        return load_file(path)
    if start.startswith(b"\x80"):
        return torch.load(path, weights_only=True, map_location="cpu")
    raise _wrong_file(path, _kind_of(start))


def _read_zip(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise UnusableInput(f"--inputs: {path} is cut short. Copy or save it again.")
    with zipfile.ZipFile(path) as archive:
        members = {name.rpartition("/")[2] for name in archive.namelist()}
    if "archive_format" in members:
        raise _wrong_file(path, "an exported program")
    if "constants.pkl" in members:
        raise _wrong_file(path, "a TorchScript archive")
    if "data.pkl" in members:
        return torch.load(path, weights_only=True, map_location="cpu")
    if not all(name.endswith(".npy") for name in members):
        raise _wrong_file(path, "a zip of other files")
    with np.load(path, allow_pickle=False) as arrays:
        is_positional = arrays.files == [f"arr_{index}" for index in range(len(arrays.files))]
        return tuple(arrays.values()) if is_positional else dict(arrays)


def _kind_of(start: bytes) -> str:
    if not start:
        return "empty"
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            return kind
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in start)
    if is_text:
        return "JSON text" if start.lstrip().startswith((b"{", b"[")) else "text"
    return "in no format that holds tensors"


def _wrong_file(path: Path, kind: str) -> UnusableInput:
    return UnusableInput(f"--inputs: {path} is {kind}. {_HOW_TO_SAVE}")
