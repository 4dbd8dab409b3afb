"""Reads a `.pt2` into a `Program`. Weights are mapped, not copied."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.export.graph_signature import InputKind

from frostfold.common.errors import UnusableInput
from frostfold.files import layout
from frostfold.files.container import Archive, open_archive
from frostfold.files.raw_weights import RawWeights
from frostfold.graph.nodes import fake
from frostfold.graph.objects import PickledObject
from frostfold.graph.program import Program
from frostfold.graph.tensors import is_plain, view_of, without_repeats
from frostfold.serialization import pickles
from frostfold.serialization.decoder import decode
from frostfold.serialization.literals import blank_tensor
from frostfold.serialization.pickles import NeedsTrust
from frostfold.serialization.subclasses import make_weights_plain

Hold = Callable[[Tensor], Tensor]


def read(path: Path, *, trust_pickle: bool = False, hold: Hold = lambda copy: copy) -> Program:
    """The weights are mapped from the file, and `hold` gets those that had to be copied instead.

    A weight for which the file holds no data comes back as a meta tensor.
    """
    with open_archive(path) as archive, ThreadPoolExecutor(1) as background:
        document, raw = archive.document, RawWeights(archive)
        views, others = raw.embedded, archive.mapped(_other_members(archive))
        archive.require_intact(others)
        # Computing a checksum releases the GIL, so it runs while the graph is decoded.
        intact = background.submit(raw.require_intact)
        values = _plain_weights(archive, raw, hold)
        if archive.old_pickles or len(values) < len(archive.payloads):
            intact.result()
            values |= _pickled_weights(archive, views, trust_pickle)  # this may import custom ops
        example = others.pop(layout.example_member(archive.model), memoryview(b""))
        opened_example = _example(example, trust_pickle)
        program = decode(document)
        intact.result()

        for node, spec in program.inputs.items():
            if spec.kind is InputKind.CUSTOM_OBJ:
                program.objects[node] = values[str(spec.target)]
            elif program.is_weight(node):
                tensor = program.tensors[node] = values[str(spec.target)]
                if (tensor.shape, tensor.dtype) != (fake(node).shape, fake(node).dtype):
                    raise archive.damaged(f"'{spec.target}' does not have the shape that the graph expects")
        program.interface = replace(program.interface, example=opened_example, stored_example=example)
        program.encoded_graph = document["graph_module"]
        program.fingerprint, program.provenance = archive.fingerprint, archive.provenance
        # Written by itself, one of several programs gets the name that `torch.export.load` looks for.
        program.name, program.other_members = archive.model if len(archive.models) == 1 else "model", others
        program.mapped_files = tuple(raw.stamps)
    make_weights_plain(program)
    return program


def _plain_weights(archive: Archive, raw: RawWeights, hold: Hold) -> dict[str, Any]:
    by_member: dict[str, dict[str, Tensor]] = {}
    for name, payload in archive.payloads.items():
        if not payload.is_pickled:
            by_member.setdefault(payload.member, {})[name] = blank_tensor(payload.meta)
    values: dict[str, Any] = {}
    for member, blanks in by_member.items():
        if layout.EXTERNAL in member:
            values |= _from_sidecar(raw.external, blanks, hold)
        else:
            storage = _storage(raw.embedded[member])
            for name, blank in blanks.items():
                values[name] = view_of(storage, blank) if storage.nbytes() or not blank.numel() else blank
    return values


def _from_sidecar(views: dict[str, memoryview], blanks: dict[str, Tensor], hold: Hold) -> dict[str, Tensor]:
    """The weights that share one storage."""
    (name, first), *others = blanks.items()
    if not others and first.is_contiguous() and not first.storage_offset():
        return {name: view_of(_storage(views[name]), first)}
    # Safetensors knows neither strides nor sharing, so these are copied into place.
    shared = torch.zeros(max(blank.untyped_storage().nbytes() for blank in blanks.values()), dtype=torch.uint8)
    for name, blank in blanks.items():
        stored = view_of(_storage(views[name]), blank.new_empty(blank.shape))
        placed = view_of(shared.untyped_storage(), blank)
        without_repeats(placed, blank.stride()).copy_(without_repeats(stored, blank.stride()))
    storage = hold(shared).untyped_storage()
    return {name: view_of(storage, blank) for name, blank in blanks.items()}


def _storage(view: memoryview) -> UntypedStorage:
    return torch.frombuffer(view, dtype=torch.uint8).untyped_storage() if view else UntypedStorage()


def _pickled_weights(archive: Archive, views: dict[str, memoryview], trusted: bool) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, payload in archive.payloads.items():
        if payload.is_pickled and not trusted:
            raise _distrusted(archive, f"'{name}' as a pickled object")
        if payload.is_pickled and payload.meta is None:
            values[name] = PickledObject.in_member(payload.member, views[payload.member])
            values[name].open()
        elif payload.is_pickled:
            values[name] = pickles.load(views[payload.member], trusted=True)
    for member in filter(views.__getitem__, archive.old_pickles):
        try:
            loaded = pickles.load(views[member], trusted=trusted)
            if not (trusted or all(map(is_plain, loaded.values()))):
                raise NeedsTrust
        except NeedsTrust:
            raise _distrusted(archive, "pickled objects") from None
        values |= {name: value if torch.is_tensor(value) else PickledObject.of(value) for name, value in loaded.items()}
    return values


def _distrusted(archive: Archive, what: str) -> UnusableInput:
    return archive.error(f"stores {what}, which could run code. If you trust the file, pass --trust-pickle.")


def _example(stored: memoryview, trusted: bool) -> Any:
    """None if there is none that can be opened. Inputs are then made up."""
    with suppress(NeedsTrust):
        return pickles.load(stored, trusted=trusted) if stored else None


def _other_members(archive: Archive) -> list[str]:
    """The sample inputs and the extra files, which pass through unchanged."""
    example = layout.example_member(archive.model)
    return [*archive.extras, *([example] if example in archive.members else [])]
