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

    def pickle(self, model: str) -> str:
        """Where torch up to 2.8 put all of the shelf's tensors, as one `torch.save` file."""
        return f"{self.folder}{model}.pt"


STATE = Shelf("data/weights/", "weight_", "weights")
CONSTANTS = Shelf("data/constants/", "tensor_", "constants")
SHELVES = (STATE, CONSTANTS)


def graph_member(model: str) -> str:
    return f"models/{model}.json"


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
    return (FLAT_ARCHIVE | {"version": "archive_version"}).get(member, member.replace("extra_files/", "extra/", 1))


def weights_path(program: Path) -> Path:
    return program.with_suffix(".safetensors")
