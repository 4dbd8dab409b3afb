"""Opens the zip behind a `.pt2`. Does not import torch."""

import hashlib
import json
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from frostfold.common.errors import UnusableInput, first_line, suggestion, using_scratch_space
from frostfold.common.gc_pause import collector_paused
from frostfold.files import layout, limits, manifest, screening, wrong_file
from frostfold.files.mapping import map_spans
from frostfold.files.provenance import Provenance
from frostfold.files.stamps import FileStamp

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError, RuntimeError, OSError)
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, AssertionError, ArithmeticError)


class Archive:
    """An open `.pt2`. Members go by their names below its root folder, in today's layout whichever torch wrote it.

    Each part is read when it is first asked for, and only once. JSON has been screened and is within the limits.
    """

    def __init__(self, path: Path, file: IO[bytes], opened: zipfile.ZipFile, chosen: str | None = None) -> None:
        self.path, self._file, self._zip, self._chosen = path, file, opened, chosen
        self.stamp = FileStamp.of(path)
        self.size = path.stat().st_size
        files = {info.filename.replace("\\", "/"): info for info in opened.infolist()}
        files = {name: info for name, info in files.items() if not name.endswith("/")}
        markers = [name for name in files if name.rpartition("/")[2] == layout.FORMAT_MARKER]
        if markers:
            root = min(markers, key=len).removesuffix(layout.FORMAT_MARKER)
            self.members = {name[len(root) :]: info for name, info in files.items() if name.startswith(root)}
        elif not files.keys().isdisjoint(layout.FLAT_ARCHIVE):
            self.members = {layout.from_flat_archive(name): info for name, info in files.items()}
        elif any(name.endswith(layout.graph_member("model")) for name in files):
            raise self.damaged(f"'{layout.FORMAT_MARKER}' is missing")
        else:
            raise self.error(wrong_file.not_a_program(wrong_file.kind_of_zip(files)))
        # Python cannot bound what the other methods unpack to, and torch cannot read them at all.
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in files.values()):
            raise self.error("is compressed with another method than deflate. Zip it again without compression.")
        limits.require_modest_growth(sum(info.file_size for info in files.values()), self.size)
        # In the flat layout, this member holds the schema's version instead.
        if markers and layout.VERSION_MARKER in self.members:
            self._require_known_version()

    def _require_known_version(self) -> None:
        with self._zip.open(self.info(layout.VERSION_MARKER)) as opened:
            version = int(opened.read(16))
        if version != int(layout.MARKERS[layout.VERSION_MARKER]):
            raise layout.TooNew(f"has an archive version ({version})")

    def error(self, problem: str) -> UnusableInput:
        return UnusableInput(f"{self.path} {problem}")

    def damaged(self, how: str) -> UnusableInput:
        return self.error(f"is damaged: {how}. Copy or export it again.")

    def info(self, member: str) -> zipfile.ZipInfo:
        if member not in self.members:
            raise self.damaged(f"'{member}' is missing")
        return self.members[member]

    def _json_text(self, member: str) -> bytes:
        size = self.info(member).file_size
        limits.require_json_size(size)
        with self._zip.open(self.info(member)) as opened:
            text = opened.read(size)  # no more than it declares, whatever it would unpack to
        if not text:
            raise self.damaged(f"'{member}' is empty")
        limits.require_json_content(text)
        return text

    def _json(self, member: str) -> Any:
        return json.loads(self._json_text(member))

    def mapped(self, members: Iterable[str]) -> dict[str, memoryview]:
        """The aligned bytes of each, not yet checked against its checksum.

        A member that zipping again has compressed or moved is unpacked to a scratch file, and mapped from there.
        """
        starts = {member: self._start(member) for member in members}
        spans = {name: (start, start + self.info(name).file_size) for name, start in starts.items() if start}
        views = map_spans(self._file, spans)
        return views if len(views) == len(starts) else views | self._unpacked(starts.keys() - spans.keys())

    def _start(self, member: str) -> int | None:
        """Where its data lies in the file. None if it cannot be mapped there."""
        info = self.info(member)
        self._file.seek(info.header_offset)
        _, name_length, extra_length = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start: int = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        is_in_place = info.compress_type == zipfile.ZIP_STORED and start % layout.ALIGNMENT == 0
        return start if is_in_place else None

    def _unpacked(self, members: Iterable[str]) -> dict[str, memoryview]:
        spans = {}
        with using_scratch_space(), tempfile.TemporaryFile() as scratch:
            for member in members:
                scratch.write(bytes(-scratch.tell() % layout.ALIGNMENT))
                start = scratch.tell()
                with self._zip.open(self.info(member)) as opened:
                    shutil.copyfileobj(opened, scratch)
                spans[member] = (start, scratch.tell())
            scratch.flush()
            return map_spans(scratch, spans)

    def require_intact(self, views: Mapping[str, memoryview]) -> None:
        for member, view in views.items():
            # Torch can be told to write no checksums, and then leaves them zero.
            if self.info(member).CRC and zlib.crc32(view) != self.info(member).CRC:
                raise self.damaged(f"'{member}' fails its checksum")

    @cached_property
    def models(self) -> list[str]:
        """The names of its programs. The one that `torch.export.load` returns comes first."""
        graphs = (name for name in self.members if name.startswith("models/") and name.endswith(".json"))
        names = (layout.plain_name(name.removeprefix("models/").removesuffix(".json")) for name in graphs)
        return sorted(names, key=lambda name: name != "model")

    @property
    def is_ambiguous(self) -> bool:
        """Whether it has several programs, and was not opened by the path of one of them."""
        return self._chosen is None and len(self.models) > 1

    @cached_property
    def model(self) -> str:
        """The program that was asked for, or the only one."""
        if self.is_ambiguous:
            raise _several(self.path, {name: self.path / name for name in self.models})
        if self._chosen is not None and self._chosen not in self.models:
            known = f"It holds {', '.join(self.models) or 'none'}."
            raise self.error(f"has no program '{self._chosen}'.{suggestion(self._chosen, self.models)} {known}")
        if self.models:
            return self._chosen or self.models[0]
        if any(name.startswith(layout.COMPILED) for name in self.members):
            raise self.error(f"is an AOTInductor package, which holds only compiled code. {wrong_file.HOW_TO_EXPORT}")
        raise self.damaged(f"'{layout.graph_member('model')}' is missing")

    @property
    def document(self) -> Any:
        """The program's JSON, with nothing in it that torch would run as code."""
        return self._graph[0]

    @cached_property
    def _graph(self) -> tuple[Any, "hashlib._Hash"]:
        """The document, and the hash of its text."""
        text = self._json_text(layout.graph_member(self.model))
        document = screening.parse(text)
        if (major := document["schema_version"]["major"]) != layout.SCHEMA_MAJOR:
            cure = "Upgrade frostfold." if major > layout.SCHEMA_MAJOR else "Export it again with a recent torch."
            raise self.error(f"has export schema {major}, and frostfold reads {layout.SCHEMA_MAJOR}. {cure}")
        limits.require_modest_program(document)
        return document, hashlib.sha256(text)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.from_json(self.stored_provenance)

    @cached_property
    def stored_provenance(self) -> dict[str, Any]:
        member = layout.provenance_member(self.model, len(self.models))
        recorded: dict[str, Any] = self._json(member) if member in self.members else {}
        if recorded.get("format", 0) > layout.FORMAT_VERSION:
            raise self.error("was written by a newer frostfold. Upgrade frostfold.")
        options = recorded.get("options", {})
        numbers = (recorded.get("source_weight_bytes", 0), options.get("max_error", 0))
        if not all(isinstance(number, (int, float)) for number in numbers):
            raise self.damaged(f"'{member}' holds something else for a number")
        for name in layout.checked(recorded.get("rules", []), list):
            layout.text(name)
        return recorded

    @property
    def weights_path(self) -> Path:
        """Where its safetensors file is, if it has one."""
        shared = self.provenance.shared_weights
        if shared and shared["file"]:
            return self.path.with_name(layout.plain_name(shared["file"]))
        return layout.weights_path(self.path)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the graph and of every member's checksum, so that no weight is read again for it."""
        checksums = sorted((name, info.CRC) for name, info in self.members.items() if name != layout.SERIALIZATION_ID)
        digest = self._graph[1].copy()
        digest.update(repr(checksums).encode())
        if len(self.models) > 1:  # two programs may have one graph, and other weights
            digest.update(self.model.encode())
        return digest.hexdigest()

    @cached_property
    def payloads(self) -> dict[str, layout.Payload]:
        """Where and how each weight is stored, by name. Torch up to 2.8 recorded none of this."""
        return self._payloads_of(self.model)

    def _payloads_of(self, model: str) -> dict[str, layout.Payload]:
        folders = (folder for folder in layout.TENSOR_FOLDERS if folder.pickle(model) not in self.members)
        return {
            name: layout.Payload(folder.path + entry["path_name"], entry["tensor_meta"], bool(entry["use_pickle"]))
            for folder in folders
            for name, entry in self._json(folder.config(model))["config"].items()
        }

    @property
    def extras(self) -> list[str]:
        """The members that belong to no program, and not to the format."""
        taken = {*layout.MARKERS, layout.SERIALIZATION_ID, layout.PROVENANCE}
        for model in self.models:
            taken |= {layout.graph_member(model), layout.example_member(model)}
            taken.add(layout.provenance_member(model, len(self.models)))
            taken.update(part for each in layout.TENSOR_FOLDERS for part in (each.config(model), each.pickle(model)))
            payloads = self.payloads if model == self.model else self._payloads_of(model)
            taken.update(payload.member for payload in payloads.values())
        return [member for member in self.members if member not in taken]

    @cached_property
    def external(self) -> dict[str, layout.Payload]:
        """The weights that are only in the safetensors file."""
        return {name: payload for name, payload in self.payloads.items() if layout.EXTERNAL in payload.member}

    @cached_property
    def old_pickles(self) -> list[str]:
        """The members in which torch up to 2.8 stored the weights."""
        pickles = (folder.pickle(self.model) for folder in layout.TENSOR_FOLDERS)
        return [member for member in pickles if member in self.members]


def locate(path: Path) -> tuple[Path, str | None]:
    """The file of a program, and the program's name if the path is `ARCHIVE/NAME`. A folder stands for its only one."""
    if path.is_dir():
        programs = manifest.read_manifest(path).programs
        if len(programs) > 1:
            raise _several(path, programs)
        return next(iter(programs.values())), None
    return (path.parent, path.name) if path.parent.is_file() else (path, None)


def _several(path: Path, programs: Mapping[str, Path]) -> UnusableInput:
    choices = " or ".join(map(str, programs.values()))
    return UnusableInput(f"{path} holds several programs, and this takes one. Pass {choices}.")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Whatever goes wrong while the archive is being read is reported as a fault of the file."""
    path, chosen = locate(path)
    with collector_paused(), ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise UnusableInput(f"Cannot read {path}: {error.strerror}.") from None
        try:
            opened = stack.enter_context(zipfile.ZipFile(file))
        except (*_DAMAGE, *_MALFORMED):
            kind = wrong_file.kind_of(path)
            raise UnusableInput(f"{path} {wrong_file.not_a_program(kind)}") from None
        try:
            yield Archive(path, file, opened, chosen)
        except screening.Suspicious as found:
            raise UnusableInput(f"{path} was not opened, since {found} could run as code.") from found
        except layout.TooNew as novelty:
            raise UnusableInput(
                f"{path} {novelty} from a newer torch than frostfold knows. Upgrade frostfold."
            ) from None
        except (limits.Exceeded, RecursionError) as excess:
            what = excess if isinstance(excess, limits.Exceeded) else limits.TOO_DEEP
            raise UnusableInput(f"{path} {what}, which is past frostfold's limits.") from None
        except (*_DAMAGE, *_MALFORMED) as error:
            raise UnusableInput(f"{path} is damaged ({first_line(error)}). Copy or export it again.") from error
