"""Where things are in a `.pt2`: a zip with one root folder."""

from dataclasses import dataclass
from pathlib import Path

ALIGNMENT = 64
FORMAT_MARKER = "archive_format"
MARKERS = {FORMAT_MARKER: b"pt2", "archive_version": b"0", ".data/version": b"6\n", "byteorder": b"little"}
SERIALIZATION_ID = ".data/serialization_id"
SCHEMA_MAJOR = 8

PROVENANCE = "extra/frostfold.json"
#: The version of what frostfold adds to the format: the provenance, and the pairing with a safetensors file.
FORMAT_VERSION = 1
#: Stock torch prints the name of a member that it cannot find, so a graph-only file names this one.
EXTERNAL = "the weights are in the .safetensors file beside this one; open it with frostfold.load"


@dataclass(frozen=True)
class Shelf:
    """One of the two folders of tensors."""

    folder: str
    prefix: str
    kind: str

    def config(self, model: str) -> str:
        return f"{self.folder}{model}_{self.kind}_config.json"


STATE = Shelf("data/weights/", "weight_", "weights")
CONSTANTS = Shelf("data/constants/", "tensor_", "constants")
SHELVES = (STATE, CONSTANTS)


def graph_member(model: str) -> str:
    return f"models/{model}.json"


def example_member(model: str) -> str:
    return f"data/sample_inputs/{model}.pt"


def weights_path(program: Path) -> Path:
    return program.with_suffix(".safetensors")
