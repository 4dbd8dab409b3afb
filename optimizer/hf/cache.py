"""A cache that a step writes into, where transformers' own is copied whole to grow by one token.

Keys and values are stored as [position, batch, head, channel], so that the filled part is one stretch of memory.
A program is given that part with room for its own tokens at the end. That is a *window*.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from frostfold.common.errors import InputRejected

#: A sliding layer is kept whole here. The model's mask still hides what has slid out.
PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def by_head(window: Tensor) -> Tensor:
    """As attention takes it: [batch, head, position, channel]."""
    return window.permute(1, 2, 0, 3)


def by_position(states: Tensor) -> Tensor:
    return states.permute(2, 0, 1, 3)


class WindowLayer(DynamicLayer):  # type: ignore[misc]
    """What the model sees while a step is traced."""

    def __init__(self, keys: Tensor, values: Tensor, new_tokens: int) -> None:
        super().__init__()
        self._windows, self._length = (keys, values), keys.shape[0] - new_tokens
        self.keys, self.values, self.is_initialized = by_head(keys), by_head(values), True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for window, states in zip(self._windows, (keys, values), strict=True):
            window.narrow(0, self._length, states.shape[2]).copy_(by_position(states))
        self._length += keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """What `generate` sees. It may crop or reorder `keys` and `values` as it does those of any layer."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: dict[str, Tensor] = {}

    @classmethod
    def of(cls, layer: Any) -> "GrowingLayer":
        if isinstance(layer, cls):
            return layer
        if type(layer) not in PLAIN_LAYERS or (layer.is_initialized and layer.keys.shape[-2] < layer.get_seq_length()):
            raise InputRejected(f"An exported model takes a DynamicCache with all its tokens, not a {layer}.")
        growing = cls()
        if layer.get_seq_length():
            growing.hold(layer.keys, layer.values)
        return growing

    def window(self, name: str, new_tokens: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For `keys` or `values`, of which a position has these sizes. The layer is as long as it was until `hold`."""
        length, store = self.get_seq_length(), self._stores.get(name)
        filled = by_position(getattr(self, name)) if length else torch.empty((0, *sizes), dtype=dtype)
        if filled.shape[1:] != tuple(sizes):
            raise InputRejected(f"The cache holds {list(filled.shape[1:])} for a token, and this call has {sizes}.")
        if store is None or len(store) < length + new_tokens or not filled.is_set_to(store[:length]):
            store = self._stores[name] = torch.empty((2 * (length + new_tokens), *sizes), dtype=dtype)
            store[:length] = filled
        return store[: length + new_tokens]

    def hold(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.device, self.is_initialized = keys, values, keys.device, True
