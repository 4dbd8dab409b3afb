"""Reads a `.pt2` into a `Program`. Weights are mapped, not copied, and nothing is unpickled but plain tensors."""

import io
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from frostfold.archive import layout, serde, sidecar
from frostfold.archive.container import Archive, open_archive
from frostfold.nodes import fake
from frostfold.program import Program
from frostfold.tensors import view_of, without_repeats


def read(path: Path) -> Program:
    """Weights for which the file holds no data come back as meta tensors."""
    with open_archive(path) as archive, ThreadPoolExecutor(1) as background:
        document = archive.document
        payloads = {
            name: (shelf, payload) for shelf in layout.SHELVES for name, payload in archive.payloads(shelf).items()
        }
        for name, (_, payload) in payloads.items():
            _require_plain(archive, name, payload)
        members = {name: shelf.folder + payload["path_name"] for name, (shelf, payload) in payloads.items()}
        blanks = {name: serde.decode_tensor(payload["tensor_meta"]) for name, (_, payload) in payloads.items()}
        is_external = any(layout.EXTERNAL in member for member in members.values())
        # Checksums release the interpreter, so they cost nothing while the graph is decoded.
        tensors = background.submit(_external if is_external else _embedded, archive, members, blanks)
        program = serde.decode(document)
        values = tensors.result() | _saved_by_old_torch(archive)
        program.tensors = {node: values[name] for node, name in program.weights.items()}
        for node, tensor in program.tensors.items():
            if (tensor.shape, tensor.dtype) != (fake(node).shape, fake(node).dtype):
                raise archive.error(
                    f"is damaged: '{program.weights[node]}' does not have the shape that the graph expects."
                )

        example = layout.example_member(archive.model)
        stored = archive.read(example) if example in archive.members else b""
        program.interface = replace(program.interface, example=_plain_values(stored), stored_example=stored)
        program.encoded_graph = document["graph_module"]
        program.fingerprint = archive.fingerprint
        program.name, program.provenance = archive.model, archive.provenance
        program.other_members = {name: archive.read(name) for name in _other_members(archive, set(members.values()))}
    return program


def _require_plain(archive: Archive, name: str, payload: Any) -> None:
    if payload["use_pickle"]:
        raise archive.error(
            f"stores '{name}' as a pickled object, which could run code. frostfold reads plain tensors."
        )


def _saved_by_old_torch(archive: Archive) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for member in (shelf.pickle(archive.model) for shelf in layout.SHELVES):
        loaded = _plain_values(archive.read(member) if member in archive.members else b"", absent={})
        if loaded is None or any(type(value) not in (Tensor, torch.nn.Parameter) for value in loaded.values()):
            raise archive.error("holds pickled objects, which could run code. frostfold reads plain tensors.")
        tensors |= {name: value.detach().resolve_conj().resolve_neg() for name, value in loaded.items()}
    return tensors


def _embedded(archive: Archive, members: dict[str, str], blanks: dict[str, Tensor]) -> dict[str, Tensor]:
    # A private mapping: a program that writes its state never touches the file.
    mapped: Any = UntypedStorage.from_file(str(archive.path), False, archive.path.stat().st_size)
    storages = {member: _storage(archive, member, mapped) for member in dict.fromkeys(members.values())}
    tensors = {}
    for name, blank in blanks.items():
        storage = storages[members[name]]
        is_short = blank.numel() and blank.untyped_storage().nbytes() > storage.nbytes()
        if is_short and storage.nbytes():
            raise archive.error(f"is damaged: it holds too little data for '{name}'. Copy or export it again.")
        tensors[name] = blank if is_short else view_of(storage, blank)
    return tensors


def _storage(archive: Archive, member: str, mapped: UntypedStorage) -> UntypedStorage:
    info, start = archive.info(member), archive.offset(member)
    if not info.file_size:
        return UntypedStorage()
    if start is None:
        return torch.frombuffer(bytearray(archive.read(member)), dtype=torch.uint8).clone().untyped_storage()
    storage: UntypedStorage = mapped[start : start + info.file_size]
    # Torch can be told to write no checksums, and then leaves them zero.
    if info.CRC and zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data) != info.CRC:
        raise archive.error(f"is damaged: '{member}' fails its checksum. Copy or export it again.")
    return storage


def _external(archive: Archive, members: dict[str, str], blanks: dict[str, Tensor]) -> dict[str, Tensor]:
    values = sidecar.read(layout.weights_path(archive.path), archive.provenance["weights_checksum"], blanks)
    sharing: dict[str, list[str]] = {}
    for name, member in members.items():
        sharing.setdefault(member, []).append(name)
    for names in sharing.values():
        first = blanks[names[0]]
        if len(names) == 1 and first.is_contiguous() and not first.storage_offset():
            values[names[0]] = values[names[0]].as_strided(first.shape, first.stride())
            continue
        # Safetensors knows neither strides nor sharing, so these are copied into place.
        size = max(blanks[name].untyped_storage().nbytes() for name in names)
        storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        for name in names:
            placed, strides = view_of(storage, blanks[name]), blanks[name].stride()
            without_repeats(placed, strides).copy_(without_repeats(values[name], strides))
            values[name] = placed
    return values


def _plain_values(stored: bytes, absent: Any = None) -> Any:
    """None if they hold objects that only a full unpickling could build."""
    try:
        return torch.load(io.BytesIO(stored), weights_only=True, map_location="cpu") if stored else absent
    except pickle.UnpicklingError:
        return None


def _other_members(archive: Archive, tensors: set[str]) -> list[str]:
    """Extra files and other programs, which pass through unchanged."""
    model = archive.model
    own = {layout.graph_member(model), layout.example_member(model), *(shelf.config(model) for shelf in layout.SHELVES)}
    own |= {shelf.pickle(model) for shelf in layout.SHELVES}
    own |= {*tensors, *layout.MARKERS, layout.SERIALIZATION_ID, layout.PROVENANCE}
    return [name for name in archive.members if name not in own]
