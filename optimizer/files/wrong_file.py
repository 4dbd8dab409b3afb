"""Tells what a file is from its content, so that one given by mistake can be named."""

import zipfile
from collections.abc import Collection
from enum import Enum
from pathlib import Path

from frostfold.files import layout

HOW_TO_EXPORT = "Save the model with torch.export.save(torch.export.export(model, args), path)."


class Kind(Enum):
    """Each value completes the sentence "The file ..."."""

    EMPTY = "is empty"
    CUT_SHORT = "is cut short: the end of the archive is missing"
    LFS_POINTER = "is a Git LFS pointer"
    WEB_PAGE = "is a web page"
    PROGRAM = "is an exported program"
    ZIPPED_PROGRAM = "is a zip with a .pt2 inside"
    TORCH_SAVE = "is a torch.save checkpoint"
    PICKLE = "is a pickle"
    SAFETENSORS = "is a safetensors file"
    JSON = "is a JSON file"
    TORCHSCRIPT = "is a TorchScript archive"
    ONNX = "looks like an ONNX model"
    GGUF = "is a GGUF model"
    EXECUTORCH = "is an ExecuTorch program"
    TFLITE = "is a TensorFlow Lite model"
    HDF5 = "is an HDF5 file"
    NUMPY = "is a NumPy file"
    COMPRESSED = "is a compressed file"
    TAR = "is a tar archive"
    ZIP = "is a zip file"
    UNKNOWN = "is of a kind that frostfold does not know"


#: Where each kind has which bytes.
_SIGNATURES = [
    (4, b"\0\0\0\0{", Kind.SAFETENSORS),  # first, since its header's length can start like any of the others
    (0, layout.LFS_POINTER, Kind.LFS_POINTER),
    (0, b"PK", Kind.ZIP),
    (0, b"GGUF", Kind.GGUF),
    (4, b"ET12", Kind.EXECUTORCH),
    (4, b"TFL3", Kind.TFLITE),
    (0, b"\x89HDF", Kind.HDF5),
    (0, b"\x93NUMPY", Kind.NUMPY),
    (0, b"\x1f\x8b", Kind.COMPRESSED),
    (0, b"\xfd7zXZ", Kind.COMPRESSED),
    (0, b"\x28\xb5\x2f\xfd", Kind.COMPRESSED),
    (257, b"ustar", Kind.TAR),
    (0, b"\x80", Kind.PICKLE),
    (0, b"\x08", Kind.ONNX),
]
#: What to do about a file that was meant to be the right one.
_CURES = {
    Kind.EMPTY: "Copy or save it again.",
    Kind.CUT_SHORT: "Copy or save it again.",
    Kind.LFS_POINTER: "Run 'git lfs pull'.",
    Kind.WEB_PAGE: "Download the file itself.",
    Kind.ZIPPED_PROGRAM: "Unzip it first.",
    Kind.COMPRESSED: "Unpack it first.",
    Kind.TAR: "Unpack it first.",
}


def kind_of(path: Path) -> Kind:
    """Raises `OSError` if the file cannot be read."""
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        return Kind.EMPTY
    kind = next((kind for offset, magic, kind in _SIGNATURES if start.startswith(magic, offset)), None)
    if kind is Kind.ZIP:
        try:
            with zipfile.ZipFile(path) as archive:
                return kind_of_zip(archive.namelist())
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return Kind.CUT_SHORT
    text = start.decode("utf-8-sig", "replace").lstrip().lower()
    if text.startswith(("<!doctype html", "<html")):
        return Kind.WEB_PAGE
    return kind or (Kind.JSON if text.startswith("{") else Kind.UNKNOWN)


def kind_of_zip(names: Collection[str]) -> Kind:
    files = {name.rpartition("/")[2] for name in names}
    if layout.FORMAT_MARKER in files or not files.isdisjoint(layout.FLAT_ARCHIVE):
        return Kind.PROGRAM
    if "constants.pkl" in files:
        return Kind.TORCHSCRIPT
    if "data.pkl" in files:
        return Kind.TORCH_SAVE
    if any(name.endswith(".pt2") for name in files):
        return Kind.ZIPPED_PROGRAM
    return Kind.NUMPY if files and all(name.endswith(".npy") for name in files) else Kind.ZIP


def mistaken_for(kind: Kind, wanted: str, cure: str) -> str:
    """What to say after the name of a file of this kind, where `wanted`, such as "a checkpoint", was expected."""
    if kind in _CURES:
        return f"{kind.value}. {_CURES[kind]}"
    return f"is not {wanted}. {cure}" if kind is Kind.UNKNOWN else f"{kind.value}, not {wanted}. {cure}"


def not_a_program(kind: Kind) -> str:
    if kind is Kind.SAFETENSORS:
        return f"{kind.value}, which holds no graph. Pass the .pt2 file."
    return mistaken_for(kind, "a .pt2 archive", HOW_TO_EXPORT)
