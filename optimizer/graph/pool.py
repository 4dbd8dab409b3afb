"""Memory that the programs of one model share: what they have in common is held once."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.tensors import by_storage, clone_together, view_of

_BYTES_IN_KEY = 256


class Pool:
    """It keeps all that it has handed out alive, so it serves one round of loading."""

    def __init__(self) -> None:
        self._held: dict[Hashable, list[Tensor]] = defaultdict(list)

    def constant(self, filled: Tensor) -> Tensor:
        """An earlier flat tensor with the same bits, or else this one. Nothing may write to either."""
        data = filled.view(torch.uint8)
        key = (filled.dtype, len(data), data[:_BYTES_IN_KEY].numpy().tobytes())
        if (earlier := self._find(key, data)) is not None:
            return earlier.view(filled.dtype)
        self._held[key].append(data)
        return filled

    def adopt(self, weights: dict[Node, Tensor]) -> dict[Node, Tensor]:
        """Copies, except that a weight with the name and the bits of an earlier one becomes a view of that."""
        adopted: dict[Node, Tensor] = {}
        for group in by_storage(weights):
            copies = clone_together({node: weights[node] for node in group})
            data = _all_bytes(copies[group[0]])
            found = (self._find(node.name, data) for node in group)
            held = next((earlier for earlier in found if earlier is not None), data)
            for node, copy in copies.items():
                self._held[node.name].append(held)
                adopted[node] = view_of(held.untyped_storage(), copy)
        return adopted

    def _find(self, key: Hashable, data: Tensor) -> Tensor | None:
        return next((earlier for earlier in self._held[key] if torch.equal(earlier, data)), None)


def _all_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
