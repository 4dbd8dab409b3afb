"""What a file records about the run of frostfold that wrote it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, TypedDict


class SharedWeights(TypedDict):
    """How a program finds its weights in a safetensors file that also has those of other programs."""

    #: Its name, unless that is the archive's own with the other suffix.
    file: str | None
    #: The key that a weight has there, by the key that it would have in a file of its own, where those differ.
    keys: dict[str, str]
    #: The checksum of this program's weights alone.
    checksum: str


@dataclass(frozen=True)
class Provenance:
    """The field names are the stored keys. A plain export has the defaults."""

    version: str | None = None
    #: The options that shaped the program, as `Options.recorded` gives them.
    options: dict[str, Any] = field(default_factory=dict)
    #: The size of the first export's weights, from which growth is counted however often it is optimized.
    source_weight_bytes: int | None = None
    source_fingerprint: str | None = None
    format: int = 0
    #: Pairs the program with its safetensors file.
    weights_checksum: str | None = None
    #: The names of the rules that the run knew. None in a file from before they were recorded.
    rules: list[str] | None = None
    shared_weights: SharedWeights | None = None

    @classmethod
    def from_json(cls, recorded: Mapping[str, Any]) -> Self:
        return cls(**{each.name: recorded[each.name] for each in fields(cls) if each.name in recorded})

    def to_json(self) -> dict[str, Any]:
        """A key that a reader would take for a number or a list is left out rather than null."""
        stored = asdict(self)
        for key in ("source_weight_bytes", "rules", "shared_weights"):
            if stored[key] is None:
                del stored[key]
        return stored

    @property
    def target(self) -> str:
        return str(self.options.get("target", "portable"))

    @property
    def is_exact(self) -> bool:
        return bool(self.options.get("exact"))

    @property
    def is_pinned(self) -> bool:
        return bool(self.options.get("pin"))

    @property
    def max_error(self) -> float | None:
        """The budget of a lower precision."""
        return self.options.get("max_error")
