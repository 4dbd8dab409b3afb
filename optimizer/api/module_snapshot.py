"""Notices what has changed in a live module, cheaply enough to ask before each call."""

import ctypes
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from frostfold.common.errors import UnusableInput
from frostfold.graph.tensors import extent, has_data, is_plain, ties
from frostfold.runtime.module import InferenceModule

_version = attrgetter("_version")
_tables = attrgetter("_parameters", "_buffers", "_modules")
#: Of a large weight, each call compares this many bytes at the start, in the middle and at the end.
_SAMPLE_BYTES = 64
_MOST_CHANNELS = 1 << 14


class ModuleSnapshot:
    """A module's submodules and weights at one moment. It copies no weight, and adds no hook to the module.

    `is_current` is the quick test. It sees any replaced submodule or tensor, and any write that moves a version
    counter. For writes that do not, it compares the running statistics of norm layers whole, and a sample of every
    other weight. `changed_since` reads every byte, and misses nothing.
    """

    def __init__(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Each of `weights` is looked up in the module by name. One that it does not have is taken as given."""
        self.module = module
        named = module.named_modules(remove_duplicate=False)
        self._modules = {path: part for path, part in named if not isinstance(part, InferenceModule)}
        self._members = self._current_members()
        self._attribute_slots = self._slots_of_attributes(weights)
        self._attributes = self._current_attributes()
        found = self._parameters_and_buffers() | dict(zip(self._attribute_slots, self._attributes, strict=True))
        self._names = set(found)
        self._live = {name: require_plain(name, found.get(name, tensor)) for name, tensor in weights.items()}
        #: Each weight, by name. They share memory with the module's, but stay put when those are given new memory.
        self.weights = {name: tensor.detach() for name, tensor in self._live.items()}

        self._addresses = {name: tensor.data_ptr() for name, tensor in self._live.items()}
        self._counted = {name: tensor for name, tensor in self._live.items() if not tensor.is_inference()}
        self._versions = {name: tensor._version for name, tensor in self._counted.items()}
        memories = {name: _memory(tensor) for name, tensor in self.weights.items()}
        self._checksums = {name: zlib.crc32(memory) for name, memory in memories.items()}
        self._samples = [part for name, memory in memories.items() for part in _sample(memory, self._live[name])]
        self._sampled = b"".join(self._samples)

    def _current_members(self) -> list[Any]:
        tables = chain.from_iterable(map(_tables, self._modules.values()))
        return [member for table in tables if table for member in table.values()]

    def _current_attributes(self) -> list[Any]:
        return [table.get(key) for table, key in self._attribute_slots.values()]

    def _parameters_and_buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{key}".removeprefix("."): tensor
            for path, part in self._modules.items()
            for key, tensor in (*part._parameters.items(), *part._buffers.items())
            if tensor is not None
        }

    def _slots_of_attributes(self, names: Collection[str]) -> dict[str, tuple[dict[str, Any], str]]:
        """For each weight that is an ordinary attribute: its module's `__dict__`, and its key there."""
        slots = {}
        for name in names:
            path, _, key = name.rpartition(".")
            if path in self._modules and isinstance(vars(self._modules[path]).get(key), Tensor):
                slots[name] = (vars(self._modules[path]), key)
        return slots

    def is_current(self) -> bool:
        members, live = self._current_members(), self._live.values()
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and all(map(is_, self._current_attributes(), self._attributes))
            # The samples may be read only while their addresses hold.
            and list(map(Tensor.data_ptr, live)) == list(self._addresses.values())
            and all(map(Tensor.is_set_to, live, self.weights.values()))
            and list(map(_version, self._counted.values())) == list(self._versions.values())
            and b"".join(self._samples) == self._sampled
        )

    def retaken(self) -> "ModuleSnapshot":
        return ModuleSnapshot(self.module, self._live)

    def has_structure_of(self, earlier: "ModuleSnapshot") -> bool:
        """Whether it has the same submodules and names of weights, and its weights are tied in the same way."""
        return (
            list(self._modules) == list(earlier._modules)
            and all(map(is_, self._modules.values(), earlier._modules.values()))
            and self._names == earlier._names
            and ties(self.weights) == ties(earlier.weights)
        )

    def changed_since(self, earlier: "ModuleSnapshot") -> dict[str, Tensor]:
        """The weights that were replaced or written, even with the values that they had."""

        def is_same(name: str) -> bool:
            now, before = self.weights[name], earlier.weights[name]
            return (
                (now.dtype, now.device) == (before.dtype, before.device)
                and now.is_set_to(before)
                and self._addresses[name] == earlier._addresses[name]
                and self._versions.get(name) == earlier._versions.get(name)
                and self._checksums[name] == earlier._checksums[name]
            )

        return {name: tensor for name, tensor in self.weights.items() if not is_same(name)}

    def count_fused_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Fused optimizers write without moving the version counters, so this moves them."""
        fused = (parameter for group in optimizer.param_groups if group.get("fused") for parameter in group["params"])
        stepped = {parameter.data_ptr() for parameter in fused if parameter.grad is not None}
        if stepped:
            written = [each for each in self._counted.values() if each.data_ptr() in stepped]
            torch.autograd.graph.increment_version(written)


def require_plain(name: str, value: Any) -> Tensor:
    if not is_plain(value):
        raise UnusableInput(f"freeze follows plain tensors only, and '{name}' is none. Export and optimize instead.")
    if not has_data(value) or value.untyped_storage().nbytes() < extent(value):
        raise UnusableInput(f"'{name}' holds no data: it is on the meta device, or was freed. Load the weights first.")
    tensor: Tensor = value
    return tensor


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """For the length of the block, undoes a call of `train()` or `eval()` on the whole module."""
    modes = {part: part.training for part in module.modules()}
    try:
        if module.training != training:
            module.train(training)
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _memory(tensor: Tensor) -> memoryview:
    """Not by way of NumPy, which would forbid the module to resize the tensor. Empty unless it is on the CPU."""
    if not tensor.is_cpu or not tensor.numel():
        return memoryview(b"")
    return memoryview((ctypes.c_char * extent(tensor)).from_address(tensor.data_ptr()))


def _sample(memory: memoryview, weight: Tensor) -> list[memoryview]:
    """Running statistics, which norm layers write without moving a version counter, have one value for each channel."""
    may_be_statistics = not isinstance(weight, nn.Parameter) and weight.dim() == 1 and len(weight) <= _MOST_CHANNELS
    if may_be_statistics or len(memory) <= 3 * _SAMPLE_BYTES:
        return [memory]
    middle = len(memory) // 2
    return [memory[:_SAMPLE_BYTES], memory[middle : middle + _SAMPLE_BYTES], memory[-_SAMPLE_BYTES:]]
