"""Joins programs that were written one by one into the files of one model, which store each weight once."""

import hashlib
import json
import re
import zipfile
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from frostfold.files import layout
from frostfold.files.container import Archive, open_archive
from frostfold.files.provenance import Provenance, SharedWeights
from frostfold.graph.tensors import bits
from frostfold.serialization.sidecar import SidecarWriter
from frostfold.serialization.writer import add_member


@dataclass(frozen=True)
class Draft:
    """One program, alone in an archive, and the archive that it goes into."""

    name: str
    path: Path
    target: Path


def bundle(drafts: list[Draft], weights: Path | None) -> None:
    """`weights` is the safetensors file for them all, if each draft has one."""
    keys, checksum = _join_sidecars(drafts, weights) if weights else ({}, None)

    def provenance(draft: Draft, own: Provenance) -> Provenance:
        if weights is None:
            return own
        file = None if weights == layout.weights_path(draft.target) else weights.name
        shared = SharedWeights(file=file, keys=keys[draft], checksum=str(own.weights_checksum))
        return replace(own, weights_checksum=checksum, shared_weights=shared)

    for target in dict.fromkeys(draft.target for draft in drafts):
        together = [draft for draft in drafts if draft.target == target]
        with zipfile.ZipFile(target, "w") as joined:
            members = _Members(joined)
            for draft in together:
                with open_archive(draft.path) as archive:
                    name = draft.name if len(together) > 1 else archive.model
                    place = layout.provenance_member(name, len(together))
                    members.add(place, json.dumps(provenance(draft, archive.provenance).to_json()).encode())
                    members.add_program(archive, name)


def _identities(contents: Iterable[tuple[Hashable, Any]]) -> list[Hashable]:
    """For the kind and bytes of each of one program's weights, what is equal for the same weight in another program.

    Two of one program are never equal: stored as one, they would be tied, and a write to either would change both.
    """
    seen: Counter[Hashable] = Counter()
    identities: list[Hashable] = []
    for kind, data in contents:
        content = (kind, hashlib.sha256(data).digest())
        identities.append((content, seen[content]))
        seen[content] += 1
    return identities


def _join_sidecars(drafts: list[Draft], path: Path) -> tuple[dict[Draft, dict[str, str]], str]:
    """For each program, the keys that are not its own; and the file's checksum."""
    stored: dict[str, Tensor] = {}
    places: dict[Hashable, str] = {}
    keys: dict[Draft, dict[str, str]] = {}
    for draft in drafts:
        with safe_open(layout.weights_path(draft.path), "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
        contents = (((tensor.dtype, tensor.shape), bits(tensor).numpy().data) for tensor in tensors.values())
        keys[draft] = {}
        for (key, tensor), identity in zip(tensors.items(), _identities(contents), strict=True):
            if identity not in places:
                places[identity] = f"{draft.name}/{key}" if key in stored else key
                stored[places[identity]] = tensor
            if places[identity] != key:
                keys[draft][key] = places[identity]
    with path.open("wb") as joined:
        writer = SidecarWriter(joined, stored)
        for key, tensor in stored.items():
            writer.add(key, tensor)
        return keys, writer.finish()


class _Members:
    """The archive that is being written."""

    def __init__(self, joined: zipfile.ZipFile) -> None:
        self._joined = joined
        self._names: set[str] = set()
        self._weights: dict[Hashable, str] = {}

    def add(self, member: str, content: bytes | memoryview) -> None:
        """Every draft has the markers and the extra files."""
        if member not in self._names:
            self._names.add(member)
            add_member(self._joined, member, memoryview(content))

    def add_program(self, archive: Archive, name: str) -> None:
        views, old = archive.mapped(archive.members), archive.model
        del views[layout.PROVENANCE]
        renamed = self._add_weights({p.member: views[p.member] for p in archive.payloads.values() if p.member in views})
        for folder in layout.TENSOR_FOLDERS:
            config = json.loads(bytes(views.pop(folder.config(old))))
            for entry in config["config"].values():
                member = folder.path + entry["path_name"]
                entry["path_name"] = renamed.get(member, member).removeprefix(folder.path)
            self.add(folder.config(name), json.dumps(config).encode())
        for member in (layout.graph_member, layout.example_member):
            self.add(member(name), views.pop(member(old)))
        for other in (other for other in views if other not in renamed):
            self.add(other, views[other])

    def _add_weights(self, views: Mapping[str, memoryview]) -> dict[str, str]:
        """The new name of each. Torch tells what a member holds from its name without the number."""
        stems = {member: re.sub(r"\d+$", "", member) for member in views}
        identities = _identities((stems[member], view) for member, view in views.items())
        renamed = {}
        for (member, view), identity in zip(views.items(), identities, strict=True):
            renamed[member] = self._weights.setdefault(identity, f"{stems[member]}{len(self._weights)}")
            self.add(renamed[member], view)
        return renamed
