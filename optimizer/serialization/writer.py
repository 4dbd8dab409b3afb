"""Writes a program as a `.pt2` and a safetensors file, streaming each weight as it is made."""

import io
import json
import struct
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import Node

from frostfold.common.errors import UnusableInput
from frostfold.files import layout
from frostfold.files.mapping import close_unused_mappings
from frostfold.files.uncached import UncachedWriter
from frostfold.graph.input_rounding import needs_format_2
from frostfold.graph.nodes import byte_size, fake
from frostfold.graph.program import Program
from frostfold.graph.tensors import by_storage, compact, raw_bytes, view_of
from frostfold.serialization import serde
from frostfold.serialization.placement import example_on_own_device
from frostfold.serialization.sidecar import SidecarWriter

# A fixed root and date make the bytes independent of the file's name and of the clock.
_ROOT = "model/"
_PADDING_FIELD = struct.Struct("<2sH")
_HEADER_SIZE, _ZIP64_FIELD_SIZE = 30, 20


def write(
    program: Program,
    graph: Any,
    made: Iterable[tuple[Node, Tensor]],
    state: set[Node],
    path: Path,
    mode: str,
    *,
    will_be_read: bool = False,
) -> None:
    """`graph` is the encoded graph, `made` yields the folded weights, and `state` holds the weights that change.

    `mode` is the value of `--weights`. Unless the files `will_be_read` next, they are kept out of the page cache.
    """
    names = program.weights
    configs: dict[layout.TensorFolder, dict[str, Any]] = {folder: {} for folder in layout.TENSOR_FOLDERS}
    numbers = count()
    with ExitStack() as stack:

        def create(file: Path, is_read: bool) -> BinaryIO:
            if file.exists():  # an earlier attempt, whose mappings must not see this one
                close_unused_mappings()
                file.unlink()
            return stack.enter_context(file.open("wb") if is_read else UncachedWriter(file))

        archive = stack.enter_context(zipfile.ZipFile(create(path, will_be_read), "w"))
        sidecar = None
        if mode != "embedded":
            blanks = {names[n]: torch.empty(fake(n).shape, dtype=fake(n).dtype, device="meta") for n in names}
            sidecar = SidecarWriter(create(layout.weights_path(path), will_be_read and mode == "external"), blanks)
        # Each file has a thread, which writes one member while the next is computed.
        to_archive, to_sidecar = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        writing: list[Future[None]] = []

        for data, tensors in _members(program, made, state):
            folder = layout.STATE if program.is_in_state_dict(next(iter(tensors))) else layout.CONSTANTS
            member = _free_name(folder, folder.prefix, numbers, program)
            _finish(writing)
            if sidecar:
                writing += [to_sidecar.submit(sidecar.add, names[node], tensor) for node, tensor in tensors.items()]
            if mode == "external":
                member += f" ({layout.EXTERNAL})"
            else:
                writing.append(to_archive.submit(add_member, archive, folder.path + member, data.numpy().data))
            for node, tensor in tensors.items():
                is_parameter = program.inputs[node].kind is InputKind.PARAMETER
                meta = serde.encode_tensor(tensor, program.device_of(node))
                configs[folder][names[node]] = _payload(member, meta, is_parameter=is_parameter)
        _finish(writing)

        others = dict(program.other_members)
        for node, pickled in program.objects.items():
            member = _free_name(layout.CONSTANTS, pickled.prefix, numbers, program)
            others[layout.CONSTANTS.path + member] = memoryview(pickled.content)
            configs[layout.CONSTANTS][str(program.inputs[node].target)] = _payload(member, None)

        checksum = sidecar.finish() if sidecar else None
        version = 2 if any(map(needs_format_2, program.graph.nodes)) else 1
        provenance = replace(program.provenance, format=version, weights_checksum=checksum).to_json()
        documents: Any = {folder.config(program.name): {"config": config} for folder, config in configs.items()}
        documents |= {layout.graph_member(program.name): serde.encode(program, graph), layout.PROVENANCE: provenance}
        members: dict[str, Any] = {name: json.dumps(document).encode() for name, document in documents.items()}
        members[layout.example_member(program.name)] = _example_bytes(program)
        for name, content in (members | others | layout.MARKERS).items():
            add_member(archive, name, memoryview(content))
    program.require_files_unchanged()


def _finish(writing: list[Future[None]]) -> None:
    while writing:
        writing.pop().result()


def _payload(member: str, meta: Any, *, is_parameter: bool = False) -> dict[str, Any]:
    return {"path_name": member, "is_param": is_parameter, "use_pickle": meta is None, "tensor_meta": meta}


def _free_name(folder: layout.TensorFolder, prefix: str, numbers: Iterator[int], program: Program) -> str:
    """The next name that none of the archive's extra files has."""
    names = (f"{prefix}{number}" for number in numbers)
    return next(name for name in names if folder.path + name not in program.other_members)


def gather_shared_state(program: Program, state: set[Node]) -> None:
    """A file keeps sharing only within its state dict, so state that shares storage moves there."""
    for group in by_storage({node: program.tensors[node] for node in program.weights if node in state}):
        if len({program.is_in_state_dict(node) for node in group}) > 1:
            for node in (node for node in group if not program.is_in_state_dict(node)):
                program.inputs[node] = replace(program.inputs[node], kind=InputKind.BUFFER, persistent=True)


def _members(
    program: Program, made: Iterable[tuple[Node, Tensor]], state: set[Node]
) -> Iterator[tuple[Tensor, dict[Node, Tensor]]]:
    """The bytes of each member, with the tensors that are views of them."""
    for group in by_storage(program.tensors):
        tensors = {node: program.tensors[node] for node in group}
        storage = tensors[group[0]].untyped_storage()
        is_state = not state.isdisjoint(group)
        can_share = len({(tensors[node].dtype, program.is_in_state_dict(node)) for node in group}) == 1
        if is_state and not can_share:
            sharing = " and ".join(f"'{program.weights[node]}'" for node in group)
            raise UnusableInput(f"{sharing} are written and share memory across dtypes, which a .pt2 cannot record.")
        if can_share and (is_state or sum(map(byte_size, group)) > storage.nbytes()):
            yield torch.empty(0, dtype=torch.uint8).set_(storage), tensors
        else:
            yield from (_alone(node, tensor) for node, tensor in tensors.items())
    yield from (_alone(node, tensor) for node, tensor in made)


def _alone(node: Node, tensor: Tensor) -> tuple[Tensor, dict[Node, Tensor]]:
    """A member for one tensor, which holds only its own elements."""
    tensor = compact(tensor)
    start = tensor.storage_offset() * tensor.element_size()
    data = raw_bytes(tensor)
    at_start = tensor.new_empty(0, device="meta").set_(
        torch.UntypedStorage(device="meta"), 0, tensor.shape, tensor.stride()
    )
    storage = tensor.untyped_storage()[start : start + data.numel()] if data.numel() else torch.UntypedStorage()
    return data, {node: view_of(storage, at_start)}


def _example_bytes(program: Program) -> bytes | memoryview:
    interface = program.interface
    if interface.stored_example is not None or interface.example is None:
        return interface.stored_example or b""
    buffer = io.BytesIO()
    torch.save(example_on_own_device(program), buffer)
    return buffer.getvalue()


def add_member(archive: zipfile.ZipFile, name: str, data: memoryview) -> None:
    """Stored, not compressed, and aligned, so that readers can map it."""
    info = zipfile.ZipInfo(_ROOT + name)
    info.external_attr = 0o644 << 16
    is_large = data.nbytes * 1.05 > zipfile.ZIP64_LIMIT  # zipfile's own test
    fixed = _HEADER_SIZE + len(info.filename.encode()) + _PADDING_FIELD.size
    if is_large:
        fixed += _ZIP64_FIELD_SIZE
    padding = -(archive.start_dir + fixed) % layout.ALIGNMENT
    info.extra = _PADDING_FIELD.pack(b"FB", padding) + b"Z" * padding
    with archive.open(info, "w", force_zip64=is_large) as member:
        member.write(data)
