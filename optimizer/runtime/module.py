"""The module that `frostfold.load` returns."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from frostfold.analysis.effects import volatile_values
from frostfold.graph.nodes import byte_size
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_together
from frostfold.runtime.executable import Executable


class InferenceModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if any(fn(tensor) is not tensor for tensor in [*self.buffers()] or [torch.empty(0)]):
            raise RuntimeError("This module keeps the device and dtypes that it was made with.")
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("This module cannot be copied or pickled. Call frostfold.load or frostfold.freeze again.")

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        if metadata.get("assign_to_params_buffers"):
            raise RuntimeError("This module is bound to its tensors, so load_state_dict cannot assign others.")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class LoadedProgram(InferenceModule):
    """No gradients are recorded. Safe to call from several threads, unless the program writes state."""

    def __init__(self, program: Program, *, pack_per_call: bool = False) -> None:
        super().__init__()
        self._executable = executable = Executable(program, pack_per_call=pack_per_call)
        unpacked = {node: tensor for node, tensor in program.tensors.items() if not executable.only_packs(node)}
        # Packing pages the file in, and one tensor that still mapped it would keep it all resident.
        if not pack_per_call and 3 * sum(map(byte_size, unpacked)) < 2 * sum(map(byte_size, program.tensors)):
            volatile = volatile_values(program)
            unpacked |= clone_together({node: tensor for node, tensor in unpacked.items() if node not in volatile})
        executable.set_weights(program.tensors | unpacked)
        for node, name in program.weights.items():
            if node in unpacked:
                self._register(name, unpacked[node], program.is_in_state_dict(node))

    def _register(self, name: str, tensor: Tensor, persistent: bool) -> None:
        *path, leaf = name.split(".")
        owner: Any = self
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = nn.Module()
            owner = owner._modules[part]
        owner._buffers[leaf] = tensor
        if not persistent:
            owner._non_persistent_buffers_set.add(leaf)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._executable(args, kwargs)
