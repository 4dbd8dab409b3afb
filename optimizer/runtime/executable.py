"""A program made ready to run on this machine, whose weights can be exchanged."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_unflatten

from frostfold.analysis import ops
from frostfold.analysis.effects import volatile_values
from frostfold.graph.calling import CallingConvention
from frostfold.graph.nodes import fake, is_tensor
from frostfold.graph.program import Program
from frostfold.runtime.codegen import Function, compile_graph
from frostfold.runtime.cuda_graph import Replay, can_replay, is_on_gpu
from frostfold.runtime.groups import callees_of_groups
from frostfold.runtime.onednn import packing
from frostfold.runtime.onednn.low_precision import made
from frostfold.runtime.onednn.marked_layers import install_kernels


def _unbound(*inputs: Any) -> list[Any]:
    raise AssertionError("no weights have been given")


@dataclass(frozen=True)
class _Bound:
    """Replaced as a whole, so that a call in another thread sees either the old weights or the new."""

    values: dict[Node, Tensor] = field(default_factory=dict)
    not_finite: frozenset[Node] = frozenset()
    careful: Function = _unbound
    ordinary: Function = _unbound


class Executable:
    """Takes the program over, and edits it. With `pack_per_call`, no weight is kept packed between calls."""

    def __init__(self, program: Program, *, pack_per_call: bool = False) -> None:
        self._calling = CallingConvention(program)
        kernels = install_kernels(program)
        self._packings = packing.plan_packing(program)
        self._output_count = len(program.user_outputs())
        callees = callees_of_groups(program.graph)
        callees |= {node: made(make, at_each_call=pack_per_call) for node, make in kernels.items()}
        self._pack = packing.pack_later if pack_per_call else packing.pack
        if pack_per_call:
            callees |= packing.packing_callees(self._packings)
        self._careful = self._ordinary = compile_graph(program.graph, program.user_inputs, _outputs(program), callees)
        self._replayed_inputs = (
            list(map(fake, program.user_inputs)) if is_on_gpu(program) and can_replay(program) else []
        )
        self._sound: set[Node] = set()
        self._watched: list[int] = []
        if self._packings or kernels:
            packing.keep_freed_memory()
            if packing.clamps_in(program):
                self._fuse_clamps(program, callees)
        # Autograd's bookkeeping of views is half the cost of a small op. Custom ops and regions may rely on it.
        is_plain = not any(map(ops.is_opaque, program.graph.nodes))
        self._dispatch: Any = torch._C._AutoDispatchBelowADInplaceOrView if is_plain else torch.no_grad
        self._bound = _Bound(program.other_values())

    def _fuse_clamps(self, program: Program, callees: Mapping[Node, Any]) -> None:
        volatile = volatile_values(program)
        sound = {node for node, tensor in program.tensors.items() if node not in volatile and packing.is_finite(tensor)}
        packed = [node for weight in sound for packing in self._packings.get(weight, ()) for node in packing[0]]
        if packing.fuse_clamps(program, [*sound, *packed]):
            self._ordinary = compile_graph(program.graph, program.user_inputs, _outputs(program), callees)
            self._sound = sound
            inputs = enumerate(program.user_inputs)
            self._watched = [index for index, node in inputs if is_tensor(node)]

    def only_packs(self, weight: Node) -> bool:
        """Whether nothing reads the weight as it was given."""
        return weight in self._packings and not weight.users

    def set_weights(self, weights: Mapping[Node, Tensor]) -> None:
        """All of them at first, and afterwards those that change."""
        values, not_finite = dict(self._bound.values), set(self._bound.not_finite).difference(weights)
        is_first = self._bound.careful is _unbound
        for node, tensor in weights.items():
            values |= self._pack(tensor, self._packings.get(node, []))
            if not self.only_packs(node):
                values[node] = tensor
            if not is_first and node in self._sound and not packing.is_finite(tensor):
                not_finite.add(node)
        careful, ordinary = self._careful(values), self._ordinary(values)
        if self._replayed_inputs:
            ordinary = Replay(ordinary, self._replayed_inputs)
        self._bound = replace(
            self._bound,
            values=values,
            not_finite=frozenset(not_finite),
            careful=careful,
            ordinary=careful if not_finite else ordinary,
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound, flat = self._bound, self._calling.flatten(args, kwargs)
        self._calling.check(flat)
        with torch.no_grad(), torch._C._DisableAutocast(), self._dispatch():
            is_ordinary = all(packing.is_ordinary(flat[position]) for position in self._watched)
            values = (bound.ordinary if is_ordinary else bound.careful)(*flat)
            updates = values[self._output_count :]
            for target, value in zip(updates[::2], updates[1::2], strict=True):
                target.copy_(value)
        return tree_unflatten(values[: self._output_count], self._calling.out_spec)


def _outputs(program: Program) -> list[Any]:
    """The user's outputs, then each tensor to write back, followed by its new value."""
    return [*program.user_outputs(), *(value for pair in program.written_back().items() for value in pair)]
