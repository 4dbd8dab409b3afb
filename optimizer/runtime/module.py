"""The module that `frostfold.load` returns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from frostfold.graph import marks
from frostfold.graph.nodes import shape
from frostfold.graph.pool import Pool
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_together, same_bits
from frostfold.runtime.executable import Adopt
from frostfold.runtime.startup import EngineChoice, start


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


class _Holder(nn.Module):
    """Gives a weight its dotted path. The loaded program itself saves and loads them all."""

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


class LoadedProgram(InferenceModule):
    """No gradients are recorded. Safe to call from several threads, unless the program writes state.

    It copies its weights, so that nothing that happens to their file can reach it. Programs with one `pool` hold the
    weights that they have in common once.
    """

    def __init__(self, program: Program, *, engine: EngineChoice = "auto", pool: Pool | None = None) -> None:
        super().__init__()
        adopt: Adopt = dict if program.device != "cpu" else clone_together
        self._engine = engine
        self._executable = start(program, engine, adopt=adopt if pool is None else pool.adopt, pool=pool)
        program.require_files_unchanged()
        self._program = _without_data(program)
        self._names = {name: node for node, name in program.weights.items()}
        self._register_buffers()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._executable(args, kwargs)

    def _weight(self, name: str) -> Tensor:
        return self._executable.weight(self._names[name])

    def _is_compiled_in(self, name: str) -> bool:
        return self._executable.is_compiled_in(self._names[name])

    def _register_buffers(self) -> None:
        """Only the weights that are read on every call, since a write to any other would go unnoticed."""
        self._modules.clear()
        self._buffers.clear()
        for name in (name for name in self._names if not self._is_compiled_in(name)):
            *path, leaf = name.split(".")
            owner: Any = self
            for part in path:
                if part not in owner._modules:
                    owner._modules[part] = _Holder()
                owner = owner._modules[part]
            owner._buffers[leaf] = self._weight(name)

    def _persistent_names(self) -> list[str]:
        return [name for name, node in self._names.items() if self._program.is_in_state_dict(node)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in self._persistent_names():
            weight = self._weight(name)
            destination[prefix + name] = weight.clone() if self._is_compiled_in(name) else weight

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Torch would take the keys that fit before it raised about the others."""
        names = self._persistent_names()
        if strict and state_dict.keys() != set(names):
            missing, unexpected = sorted(set(names) - state_dict.keys()), sorted(state_dict.keys() - names)
            raise RuntimeError(f"Missing key(s) in state_dict: {missing}. Unexpected key(s): {unexpected}.")
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing, unexpected, errors = rest
        if metadata.get("assign_to_params_buffers"):
            raise RuntimeError("This module is bound to its tensors, so load_state_dict cannot assign others.")
        names = self._persistent_names()
        given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        missing += [prefix + name for name in names if name not in given]
        unexpected += [prefix + name for name in given.keys() - names]
        given = {name: given[name] for name in names if name in given}
        misfits = [name for name, value in given.items() if getattr(value, "shape", None) != shape(self._names[name])]
        errors += [f"'{prefix}{name}' must be a tensor of shape {list(shape(self._names[name]))}." for name in misfits]
        if not misfits:
            with torch.no_grad():
                self._take(given)

    def _take(self, given: dict[str, Tensor]) -> None:
        """Kernels are chosen by the values of their weights, so new ones start the program again."""
        old = {name: self._weight(name) for name in given}
        new = {name: torch.empty_like(old[name]).copy_(value) for name, value in given.items()}
        compiled = [name for name in given if self._is_compiled_in(name) and not same_bits(old[name], new[name])]
        if compiled:
            if any(map(marks.LOW_PRECISION.is_on, self._program.graph.nodes)):
                raise RuntimeError("A lower precision was chosen for these weights. Use optimize with --checkpoint.")
            tensors = {
                node: new[name] if name in compiled else self._weight(name) for name, node in self._names.items()
            }
            self._executable = start(replace(self._program, tensors=tensors), self._engine)
            self._register_buffers()
        for name in (name for name in given if not self._is_compiled_in(name)):
            self._weight(name).copy_(new[name])


def _without_data(program: Program) -> Program:
    """What it takes to start the program again. It maps no file."""
    example = tree_map_only(Tensor, Tensor.clone, program.interface.example)
    interface = replace(program.interface, example=example, stored_example=None)
    return replace(program, tensors={}, interface=interface, other_members={}, fingerprint=None, encoded_graph=None)
