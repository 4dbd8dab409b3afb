"""Opens the zip behind a `.pt2`, or says what the file is instead. Does not import torch."""

import hashlib
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from frostfold.archive import layout, screening
from frostfold.errors import UnusableInput, first_line

_EXPORT = "Save the model with torch.export.save(torch.export.export(model, args), path)."
_MOST_JSON, _MOST_UNPACKED, _MOST_RATIO = 512 << 20, 4 << 30, 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError, RuntimeError, OSError)
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, AssertionError, OverflowError)


class Archive:
    def __init__(self, path: Path, opened: zipfile.ZipFile) -> None:
        self.path, self._zip = path, opened
        files = [info for info in opened.infolist() if not info.filename.endswith("/")]
        markers = [info.filename for info in files if info.filename.rpartition("/")[2] == layout.FORMAT_MARKER]
        if markers:
            root = min(markers, key=len).removesuffix(layout.FORMAT_MARKER)
            self.members = {info.filename[len(root) :]: info for info in files if info.filename.startswith(root)}
        elif any(info.filename in layout.FLAT_ARCHIVE for info in files):
            self.members = {layout.from_flat_archive(info.filename): info for info in files}
        else:
            raise self.error(_other_zip([info.filename for info in files]))
        if sum(info.file_size for info in files) > max(_MOST_UNPACKED, _MOST_RATIO * path.stat().st_size):
            raise self.error(f"would unpack to over {_MOST_RATIO} times its size. Zip it again without compression.")

    def error(self, problem: str) -> UnusableInput:
        return UnusableInput(f"{self.path} {problem}")

    def info(self, member: str) -> zipfile.ZipInfo:
        if member not in self.members:
            raise self.error(f"is damaged: '{member}' is missing. Copy or export it again.")
        return self.members[member]

    def read(self, member: str) -> bytes:
        return self._zip.read(self.info(member))

    def json(self, member: str) -> Any:
        return json.loads(self._json_bytes(member))

    def _json_bytes(self, member: str) -> bytes:
        if self.info(member).file_size > _MOST_JSON:
            raise self.error(
                f"has over {_MOST_JSON >> 20} MiB of JSON in '{member}', which is more than frostfold reads."
            )
        return self.read(member)

    def offset(self, member: str) -> int | None:
        """Where a member's bytes start, if they can be mapped in place."""
        info = self.info(member)
        if info.compress_type != zipfile.ZIP_STORED:
            return None
        with self.path.open("rb") as file:
            file.seek(info.header_offset)
            _, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start: int = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        return None if start % layout.ALIGNMENT or start + info.file_size > self.path.stat().st_size else start

    @cached_property
    def models(self) -> list[str]:
        graphs = (name for name in self.members if name.startswith("models/") and name.endswith(".json"))
        return [name.removeprefix("models/").removesuffix(".json") for name in graphs]

    @cached_property
    def model(self) -> str:
        """The program that `torch.export.load` returns, or the only one."""
        if "model" in self.models or len(self.models) == 1:
            return "model" if "model" in self.models else self.models[0]
        if self.models:
            raise self.error(f"holds several programs ({', '.join(self.models)}) and none is called 'model'.")
        raise self.error(f"holds no exported program; an AOTInductor package has only compiled code. {_EXPORT}")

    @cached_property
    def document(self) -> Any:
        """The program's JSON, with nothing in it that torch would run as code."""
        try:
            document = screening.parse(self._json_bytes(layout.graph_member(self.model)))
        except screening.Suspicious as found:
            raise self.error(f"was not opened, since {found} could run as code.") from found
        if (major := document["schema_version"]["major"]) != layout.SCHEMA_MAJOR:
            cure = "Upgrade frostfold." if major > layout.SCHEMA_MAJOR else "Export it again with a recent torch."
            raise self.error(f"has export schema {major}, and frostfold reads {layout.SCHEMA_MAJOR}. {cure}")
        return document

    @cached_property
    def provenance(self) -> dict[str, Any]:
        recorded: dict[str, Any] = self.json(layout.PROVENANCE) if layout.PROVENANCE in self.members else {}
        if recorded.get("format", 0) > layout.FORMAT_VERSION:
            raise self.error("was written by a newer frostfold. Upgrade frostfold.")
        return recorded

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the graph and of every member's checksum, so that no weight is read again for it."""
        checksums = sorted((name, info.CRC) for name, info in self.members.items() if name != layout.SERIALIZATION_ID)
        return hashlib.sha256(self.read(layout.graph_member(self.model)) + repr(checksums).encode()).hexdigest()

    def payloads(self, shelf: layout.Shelf) -> dict[str, Any]:
        """The description of each tensor on a shelf, by name. Torch up to 2.8 wrote none."""
        if shelf.pickle(self.model) in self.members:
            return {}
        config: dict[str, Any] = self.json(shelf.config(self.model))["config"]
        return config


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Whatever goes wrong while the archive is being read is reported as a fault of the file."""
    try:
        opened = zipfile.ZipFile(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UnusableInput(f"Cannot read {path}: {error.strerror}.") from None
    except (*_DAMAGE, *_MALFORMED):
        raise UnusableInput(f"{path} {_not_a_zip(path)}") from None
    with opened:
        try:
            yield Archive(path, opened)
        except (*_DAMAGE, *_MALFORMED) as error:
            raise UnusableInput(f"{path} is damaged ({first_line(error)}). Copy or export it again.") from error


def _not_a_zip(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty. Copy or export it again."
    if start.startswith(b"PK"):
        return "is cut short: the end of the archive is missing. Copy or export it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Run 'git lfs pull'."
    if start[8:9] == b"{":
        return "is a safetensors file, which holds no graph. Pass the .pt2 file."
    if start.startswith(b"\x80"):
        return f"is a pickle, not an exported program. {_EXPORT}"
    if start.startswith(b"\x08"):
        return f"looks like an ONNX model, not an exported program. {_EXPORT}"
    return f"is not a .pt2 archive. {_EXPORT}"


def _other_zip(names: list[str]) -> str:
    files = {name.rpartition("/")[2] for name in names}
    if "constants.pkl" in files:
        return f"is a TorchScript archive, not an exported program. {_EXPORT}"
    if "data.pkl" in files:
        return f"is a torch.save checkpoint, which holds no graph. {_EXPORT}"
    return f"is a zip file, but not a .pt2 archive. {_EXPORT}"
