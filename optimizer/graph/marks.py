"""Everything that frostfold notes on a node."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch.fx import Node

from frostfold.files.devices import DEVICE_KEY

Value = TypeVar("Value")


@dataclass(frozen=True)
class Mark(Generic[Value]):
    """A note on a node. A stored mark is saved with the graph, so its key is part of the file format."""

    key: str
    is_stored: bool = False

    def _table(self, node: Node) -> dict[str, Any]:
        table: dict[str, Any] = node.meta.get("custom", {}) if self.is_stored else node.meta
        return table

    def is_on(self, node: Node) -> bool:
        return self.key in self._table(node)

    def get(self, node: Node) -> Value | None:
        return self._table(node).get(self.key)

    def set(self, node: Node, value: Value) -> None:
        if self.is_stored:
            node.meta["custom"] = self._table(node) | {self.key: value}  # a new table, since nodes share the old one
        else:
            node.meta[self.key] = value

    def remove(self, node: Node) -> None:
        if self.is_stored:
            node.meta["custom"] = {key: value for key, value in self._table(node).items() if key != self.key}
        else:
            del node.meta[self.key]


#: On a node that is not on its program's device: the device that it is on.
DEVICE_OVERRIDE: Mark[str] = Mark(DEVICE_KEY, is_stored=True)
#: On a layer that may get a low-precision kernel at load. For int8, it holds the levels of the input.
LOW_PRECISION: Mark[dict[str, Any]] = Mark("frostfold_precision", is_stored=True)
#: On a copy that stays even where the recorded strides say that it does nothing.
RESTORES_LAYOUT: Mark[bool] = Mark("frostfold_restores_layout", is_stored=True)

#: On a node that nothing may fold or rewrite.
KEPT: Mark[bool] = Mark("frostfold_kept")
#: On a constant that a rule made on the understanding that it would be stored.
MUST_STORE: Mark[bool] = Mark("frostfold_must_store")
#: On a constant: the magnitude that a rewrite needs it to stay within, and what goes wrong otherwise.
MAGNITUDE_BOUND: Mark[tuple[float, str]] = Mark("frostfold_magnitude_bound")
#: On a value of which each element is a whole multiple of this step, within 256 neighbouring levels.
ON_GRID: Mark[float] = Mark("frostfold_on_grid")
#: On an op that was in place in the export, and is functional while the rules run.
WAS_IN_PLACE: Mark[bool] = Mark("frostfold_was_in_place")
