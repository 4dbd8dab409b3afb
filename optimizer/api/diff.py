"""`diff`: what differs between two files."""

import json
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostfold.common.gc_pause import collector_paused
from frostfold.common.options import StrPath
from frostfold.common.sizes import MIB
from frostfold.files.container import open_archive
from frostfold.files.layout import Payload, call_signature
from frostfold.files.raw_weights import RawWeights
from frostfold.inspection.alignment import hunks
from frostfold.inspection.listing import Listing
from frostfold.inspection.summary import summarize_archive
from frostfold.report.digest import size_range
from frostfold.report.records import Change, Difference, Inspection


@dataclass(frozen=True)
class _Side:
    """One of the two files. `types` and `values` are those of its weights, by name."""

    listing: Listing
    summary: Inspection
    signature: dict[str, str]
    types: dict[str, str]
    values: dict[str, NDArray[np.uint8]]


@collector_paused()
def diff(a: StrPath, b: StrPath) -> Difference:
    """Compare signatures, graphs and weights. Weights are matched by name and compared bit for bit."""
    old, new = _open(Path(a)), _open(Path(b))
    edited = {name for name in old.values.keys() & new.values.keys() if not _same(old.values[name], new.values[name])}
    signature = _changes(old.signature, new.signature)
    weights = _changes(old.types, new.types, also=edited)
    graph = hunks(old.listing.lines, new.listing.lines)
    return Difference(not (signature or weights or graph), old.summary, new.summary, signature, weights, graph)


def _same(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> bool:
    """Compares a few rows at a time, which keeps memory flat, and ends early for most weights that differ."""
    if one.shape != other.shape or not one.size:
        return one.shape == other.shape
    step = max(MIB * len(one) // one.size, 1)
    return all(np.array_equal(one[row : row + step], other[row : row + step]) for row in range(0, len(one), step))


def _open(path: Path) -> _Side:
    with open_archive(path) as archive:
        listing, raw = Listing(archive.document["graph_module"]), RawWeights(archive)
        summary = summarize_archive(archive, listing)
        types = {name: edge.value.type for name, edge in listing.weights.items()}
        raw.require_intact()
        values = _old_weights(path) if archive.old_pickles else {n: _bytes(raw, n, archive.payloads[n]) for n in types}
        return _Side(listing, summary, dict(_signature(summary, archive.document)), types, values)


def _bytes(raw: RawWeights, name: str, payload: Payload) -> NDArray[np.uint8]:
    """The tensor's shape, whatever its strides, with one more axis for the bytes of an element."""
    data = raw.external[name] if name in raw.external else raw.embedded[payload.member]
    if payload.is_pickled:
        return np.frombuffer(data, np.uint8)
    if not data or not payload.span:
        return np.empty(0, np.uint8)
    if name in raw.external:
        return np.frombuffer(data, np.uint8).reshape(*payload.sizes, payload.width)
    steps = [*(stride * payload.width for stride in payload.strides), 1]
    return np.ndarray((*payload.sizes, payload.width), np.uint8, data, payload.start, steps)


def _old_weights(path: Path) -> dict[str, NDArray[np.uint8]]:
    """Only torch can tell where they are in the pickles of torch 2.8 and older."""
    import torch

    from frostfold.serialization.reader import read

    program = read(path)
    tensors = {name: program.tensors[node] for node, name in program.weights.items()}
    return {
        name: t.unsqueeze(-1).view(torch.uint8).numpy() if t.numel() else np.empty(0, np.uint8)
        for name, t in tensors.items()
    }


def _signature(summary: Inspection, document: Any) -> Iterator[tuple[str, str]]:
    """Outputs go by position, since their names are those of nodes."""
    yield from ((f"input {value.name}", value.type) for value in summary.inputs)
    yield from ((f"output {position}", value.type) for position, value in enumerate(summary.outputs))
    yield from ((f"size {symbol}", size_range(limits)) for symbol, limits in summary.ranges.items())
    yield from ((f"state {name}", "written") for name in summary.mutated)
    yield from ((f"guard {guard}", "checked") for guard in document.get("guards_code", []))
    call = call_signature(document)
    yield "order of inputs", ", ".join(value.name for value in summary.inputs)
    yield "nesting of inputs", _nesting(json.loads(call["in_spec"])[1])
    yield "nesting of outputs", _nesting(json.loads(call["out_spec"])[1])


def _nesting(spec: Any) -> str:
    if spec["type"] is None:
        return "·"
    keys = "" if spec["context"] in (None, "null", "[]") else str(spec["context"])
    return f"{spec['type'].rpartition('.')[2]}{keys}({', '.join(map(_nesting, spec['children_spec']))})"


def _changes(old: dict[str, str], new: dict[str, str], also: Container[str] = ()) -> list[Change]:
    changes = (Change(name, old.get(name), new.get(name)) for name in old | new)
    return [change for change in changes if change.before != change.after or change.name in also]
