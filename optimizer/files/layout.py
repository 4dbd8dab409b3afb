"""Where things are in a `.pt2`, which is a zip with one root folder, and in its JSON."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Checked = TypeVar("Checked")

ALIGNMENT = 64
FORMAT_MARKER = "archive_format"
VERSION_MARKER = "archive_version"
MARKERS = {FORMAT_MARKER: b"pt2", VERSION_MARKER: b"0", ".data/version": b"6\n", "byteorder": b"little"}
SERIALIZATION_ID = ".data/serialization_id"
SCHEMA_MAJOR = 8
COMPILED = "data/aotinductor/"
LFS_POINTER = b"version https://git-lfs"

PROVENANCE = "extra/frostfold.json"
#: The version of what frostfold adds to the format: the provenance, and the pairing with a safetensors file.
#: A file states the oldest one that can hold it.
FORMAT_VERSION = 2
#: Stock torch prints the name of a member that it cannot find, so a graph-only file names this one.
EXTERNAL = "the weights are in the .safetensors file beside this one; open it with frostfold.load"
#: The only metadata key of a safetensors file: the library writes several in no fixed order.
PAIRING_KEY = "frostfold"
SAFETENSORS_METADATA = "__metadata__"

# The name and width of each of the schema's scalar types.
DTYPES = {
    1: ("uint8", 1),
    2: ("int8", 1),
    3: ("int16", 2),
    4: ("int32", 4),
    5: ("int64", 8),
    6: ("float16", 2),
    7: ("float32", 4),
    8: ("float64", 8),
    9: ("complex32", 4),
    10: ("complex64", 8),
    11: ("complex128", 16),
    12: ("bool", 1),
    13: ("bfloat16", 2),
    28: ("uint16", 2),
    29: ("float8_e4m3fn", 1),
    30: ("float8_e5m2", 1),
    31: ("float8_e4m3fnuz", 1),
    32: ("float8_e5m2fnuz", 1),
    33: ("float8_e8m0fnu", 1),
    34: ("uint32", 4),
    35: ("uint64", 8),
}


class TooNew(Exception):
    """The file uses something that this release does not know. The message says what."""


@dataclass(frozen=True)
class Payload:
    """How one weight is stored. A custom object has no `meta`."""

    member: str
    meta: Any
    is_pickled: bool

    @property
    def sizes(self) -> list[int]:
        return example_sizes(self.meta["sizes"])

    @property
    def strides(self) -> list[int]:
        return example_sizes(self.meta["strides"])

    @property
    def width(self) -> int:
        return width_of(self.meta)

    @property
    def start(self) -> int:
        """In bytes, as is `span`."""
        return int(self.meta["storage_offset"]["as_int"]) * self.width

    @property
    def span(self) -> int:
        """How much of its member the tensor needs."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return 0 if 0 in self.sizes else self.start + (last + 1) * self.width


@dataclass(frozen=True)
class TensorFolder:
    """One of the archive's two folders of tensors: that of the state dict, or that of the other constants."""

    path: str
    prefix: str
    kind: str

    def config(self, model: str) -> str:
        return f"{self.path}{model}_{self.kind}_config.json"

    def pickle(self, model: str) -> str:
        """Where torch up to 2.8 put all of the folder's tensors, as one `torch.save` file."""
        return f"{self.path}{model}.pt"


STATE = TensorFolder("data/weights/", "weight_", "weights")
CONSTANTS = TensorFolder("data/constants/", "tensor_", "constants")
TENSOR_FOLDERS = (STATE, CONSTANTS)


def graph_member(model: str) -> str:
    return f"models/{model}.json"


def provenance_member(model: str, count: int) -> str:
    """That of one of an archive's `count` programs."""
    return PROVENANCE if model == "model" or count == 1 else f"extra/frostfold.{model}.json"


def plain_name(name: Any) -> str:
    """A name from a file that becomes part of a path, and so must not lead out of its folder."""
    if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*", text(name)):
        raise ValueError(f"{name[:40]!r} cannot be the name of a file")
    return text(name)


def example_member(model: str) -> str:
    return f"data/sample_inputs/{model}.pt"


#: Torch 2.6 and 2.7 wrote the same parts without folders.
FLAT_ARCHIVE = {
    "serialized_exported_program.json": graph_member("model"),
    "serialized_state_dict.pt": STATE.pickle("model"),
    "serialized_constants.pt": CONSTANTS.pickle("model"),
    "serialized_example_inputs.pt": example_member("model"),
}


def from_flat_archive(member: str) -> str:
    return (FLAT_ARCHIVE | {"version": VERSION_MARKER}).get(member, member.replace("extra_files/", "extra/", 1))


def example_sizes(sizes: Any) -> list[int]:
    """The sizes at export. One that depends on data counts as 0."""
    return [_example_size(size) for size in sizes]


def _example_size(size: Any) -> int:
    if "as_int" in size:
        return int(size["as_int"])
    text(size["as_expr"]["expr_str"])
    return int((size["as_expr"].get("hint") or {}).get("as_int", 0))


def checked(value: Any, kind: type[Checked]) -> Checked:
    """A value from a file's JSON, where the schema has one of this type."""
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def text(value: Any) -> str:
    return checked(value, str)


def dtype_of(code: Any) -> tuple[str, int]:
    """The name and width of a scalar type."""
    if code not in DTYPES and checked(code, int) > 0:
        raise TooNew(f"has a dtype (number {code})")
    return DTYPES[code]


def width_of(meta: Any) -> int:
    return dtype_of(meta["dtype"])[1]


def byte_size(meta: Any, *, expanded: bool = False) -> int:
    """Unless it is `expanded`, a dimension of stride zero takes no bytes."""
    extents = zip(example_sizes(meta["sizes"]), meta["strides"], strict=True)
    counts = (size if expanded or stride.get("as_int") != 0 else min(size, 1) for size, stride in extents)
    return math.prod(counts) * width_of(meta)


def call_signature(document: Any) -> Any:
    """The nesting and the argument names of the program's own call."""
    return document["graph_module"]["module_call_graph"][0]["signature"]


def subgraphs_of(node: Any) -> Iterator[Any]:
    return (argument["arg"]["as_graph"]["graph"] for argument in node["inputs"] if "as_graph" in argument["arg"])


def all_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph["nodes"]:
        for inner in subgraphs_of(node):
            yield from all_graphs(inner)


def weights_path(program: Path) -> Path:
    return program.with_suffix(".safetensors")


def safetensors_key(name: str) -> str:
    """The format keeps one key for itself, so a weight of that name gets a leading dot, which no other can have."""
    return f".{name}" if name == SAFETENSORS_METADATA else name
