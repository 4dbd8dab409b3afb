"""The module that `frostfold.load` returns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_unflatten

from frostfold.analysis import ops
from frostfold.archive.reader import read
from frostfold.exported import in_state_dict
from frostfold.imports import import_modules
from frostfold.nodes import dtype, is_tensor
from frostfold.options import StrPath
from frostfold.program import Program
from frostfold.runtime.calling import Calling
from frostfold.runtime.codegen import compile_graph
from frostfold.targets.cpu import loading


class LoadedProgram(nn.Module):
    """For inference: no gradients are recorded. Safe to call from several threads, unless the program writes state."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.training = False
        self._calling = Calling(program)
        packed = loading.pack_weights(program)
        for node, name in program.weights.items():
            self._register(name, program.tensors[node], in_state_dict(program.inputs[node]))
        tokens = {node: torch.empty(0) for node, spec in program.inputs.items() if spec.kind is InputKind.TOKEN}
        outputs = _outputs(program)
        self._output_count = len(program.user_outputs())
        fixed = program.tensors | packed | tokens
        self._run = self._run_ordinary = compile_graph(program.graph, program.user_inputs, fixed, outputs)
        self._watched: list[int] = []
        if packed and loading.fuse_clamps(program, packed):
            outputs = _outputs(program)
            self._run_ordinary = compile_graph(program.graph, program.user_inputs, fixed, outputs)
            self._watched = [
                i for i, n in enumerate(program.user_inputs) if is_tensor(n) and dtype(n).is_floating_point
            ]
        # Autograd's bookkeeping of views is half the cost of a small op. Custom ops and regions may rely on it.
        is_plain = not any(map(ops.is_opaque, program.graph.nodes))
        self._dispatch: Callable[[], Any] = torch._C._AutoDispatchBelowADInplaceOrView if is_plain else torch.no_grad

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
        flat = self._calling.flatten(args, kwargs)
        self._calling.check(flat)
        with torch.no_grad(), self._dispatch():
            is_ordinary = all(loading.is_ordinary(flat[position]) for position in self._watched)
            values = self._run_ordinary(*flat) if is_ordinary else self._run(*flat)
            updates = values[self._output_count :]
            for target, value in zip(updates[::2], updates[1::2], strict=True):
                target.copy_(value)
        return tree_unflatten(values[: self._output_count], self._calling.out_spec)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if any(fn(tensor) is not tensor for tensor in (torch.empty(0), *self.buffers())):
            raise RuntimeError("A loaded program keeps the device and dtypes that it was exported with.")
        return self


def _outputs(program: Program) -> list[Any]:
    """The user's outputs, then each tensor to write back, followed by its new value."""
    return [*program.user_outputs(), *(value for pair in program.written_back().items() for value in pair)]


def load(path: StrPath, *, imports: Any = ()) -> nn.Module:
    """Open any `.pt2` for inference, with its weights memory-mapped and packed for this machine."""
    import_modules(imports)
    return LoadedProgram(read(Path(path)))
