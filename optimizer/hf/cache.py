"""A cache that a step writes into, where transformers' own is copied whole to grow by one token.

Layers that follow each other and are alike share a *store* of keys and one of values, which go by the number of the
first layer. A store is [layer, batch, head, position, channel], with room for more positions than are filled.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from frostfold.common.errors import InputRejected
from frostfold.runtime.engine.memory import allocate

#: A sliding layer is kept whole here. The model's mask still hides what has slid out.
PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
PARTS = ("keys", "values")
_LEAST_ROOM = 256


def layers_in(stores: Mapping[str, Tensor]) -> Iterator[tuple[int, str, int]]:
    """The number of each layer, its store, and its place in that."""
    return ((int(name) + place, name, place) for name, store in stores.items() for place in range(store.shape[0]))


class TracedLayer(DynamicLayer):  # type: ignore[misc]
    """What the model sees while a step is traced. `length` counts the step's own tokens too."""

    def __init__(self, keys: Tensor, values: Tensor, length: int, new_tokens: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys.narrow(2, 0, length), values.narrow(2, 0, length), True
        self._length = length - new_tokens

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for filled, states in ((self.keys, keys), (self.values, values)):
            filled.narrow(2, self._length, states.shape[2]).copy_(states)
        self._length += keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


@dataclass
class Stores:
    """All that one cache holds: for each part, its stores by name. A step only adds to `length`."""

    parts: dict[str, dict[str, Tensor]]
    rows: int
    room: int
    length: int


class StoredLayer(DynamicLayer):  # type: ignore[misc]
    """What `generate` sees. It may assign `keys` and `values`, as `crop` does, which then hide those of the stores."""

    def __init__(self, stores: Stores, name: str, place: int) -> None:
        self.stores, self._name, self._place = stores, name, place
        self.device, self.is_initialized = torch.device("cpu"), True

    def __getattr__(self, part: str) -> Tensor:
        if part not in PARTS:
            raise AttributeError(part)
        return self.stores.parts[part][self._name][self._place].narrow(2, 0, self.stores.length)

    def is_in(self, stores: Stores) -> bool:
        return self.stores is stores and "keys" not in self.__dict__ and "values" not in self.__dict__

    def get_seq_length(self) -> int:
        return self.stores.length if self.is_in(self.stores) else super().get_seq_length()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, since beam search does this for every token."""
        if not self.is_in(self.stores) or len(beam_idx) != self.stores.rows:
            super().reorder_cache(beam_idx)
            return
        for states in (self.keys, self.values):
            states.copy_(states.index_select(0, beam_idx))


class Keeper:
    """Moves a cache into stores, and into larger ones as it grows."""

    def __init__(self, shapes: Mapping[str, Mapping[str, Sequence[int]]], dtype: torch.dtype) -> None:
        """`shapes` has those of the stores at export, by part and name."""
        self._shapes, self._dtype = shapes, dtype
        self._places = list(layers_in(self._new_stores(0, 0, 0).parts["keys"]))

    def with_room(self, cache: Any, rows: int, new_tokens: int) -> Stores:
        layers = cache.layers
        layers += [DynamicLayer() for _ in range(len(layers), self._places[-1][0] + 1)]  # if it had no config
        own = [layers[index] for index, _, _ in self._places]
        old = own[0].stores if type(own[0]) is StoredLayer else None
        if old is not None and not (old.rows == rows and own[0].get_seq_length() + new_tokens < old.room):
            old = None
        if old is not None and all(type(layer) is StoredLayer and layer.is_in(old) for layer in own):
            return old
        length = _common_length(own)
        stores = None if old is None else Stores(old.parts, rows, old.room, length)
        if stores is None or not all(given.is_set_to(place) for given, place in self._pairs(own, stores)):  # cropped
            # A power of two, so that the program meets sizes that it has planned for.
            stores = self._new_stores(rows, max(1 << (length + new_tokens).bit_length(), _LEAST_ROOM), length)
            for given, place in self._pairs(own, stores):
                if given.shape != place.shape:
                    raise InputRejected(f"The cache holds {list(given.shape)}, and the call needs {list(place.shape)}.")
                place.copy_(given)
        for index, name, place_in_store in self._places:
            layers[index] = StoredLayer(stores, name, place_in_store)
        return stores

    def _pairs(self, layers: Sequence[Any], stores: Stores) -> Iterator[tuple[Tensor, Tensor]]:
        """What each layer holds, and where that belongs."""
        for layer, (_, name, place) in zip(layers, self._places, strict=True) if stores.length else ():
            yield from ((getattr(layer, part), getattr(StoredLayer(stores, name, place), part)) for part in PARTS)

    def _new_stores(self, rows: int, room: int, length: int) -> Stores:
        def new(layers: int, _: int, heads: int, __: int, channels: int) -> Tensor:
            with torch.inference_mode(False):  # so that a later step may write to it in any mode
                sizes = (layers, rows, heads, room, channels)
                return allocate(math.prod(sizes) * self._dtype.itemsize).view(self._dtype).view(sizes)

        parts = {part: {name: new(*shape) for name, shape in self._shapes[part].items()} for part in PARTS}
        return Stores(parts, rows, room, length)


def _common_length(layers: Sequence[Any]) -> int:
    length: int = layers[0].get_seq_length()
    for layer in layers:
        is_plain = type(layer) in (*PLAIN_LAYERS, StoredLayer) and layer.get_seq_length() == length
        if not is_plain or (length and layer.keys.shape[-2] != length):
            raise InputRejected(f"An exported model takes a DynamicCache with all its tokens, not a {layer}.")
    return length
