"""Runs a program that is still being rewritten, with any of its layers watched or exchanged."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.common.errors import UnusableInput, first_line
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.fold import fold
from frostfold.folding.partition import split
from frostfold.graph.cases import Case
from frostfold.graph.devices import full_precision
from frostfold.graph.nodes import arguments
from frostfold.graph.program import Program
from frostfold.graph.random_state import seeded
from frostfold.graph.scratch import Scratch
from frostfold.graph.tensors import clone_together, is_plain
from frostfold.runtime.codegen import compile_graph

#: Takes a layer's input, and gives its result, or None to let the layer run as usual.
StandIn = Callable[[Tensor], Tensor | None]


@torch.inference_mode(False)
def for_autograd(tensor: Tensor) -> Tensor:
    """The same memory, as a constant that the way back may read, even if it was made in inference mode."""
    if not tensor.is_inference() or not is_plain(tensor):
        return tensor.detach()
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage(), *place)


class InstrumentedProgram:
    """A folded copy of the program, in which each of `layers` first offers its input to a stand-in."""

    def __init__(self, program: Program, layers: list[Node], scratch: Scratch) -> None:
        twin, cpu = program.copy(), torch.device("cpu")
        twins = dict(zip(program.graph.nodes, twin.graph.nodes, strict=True))
        effects = Effects(twin)
        division = split(twin, Constants(twin, effects), sys.maxsize)
        values = fold(twin, effects, division, Evaluator(twin.tensors, cpu)).values()
        folded = {node: scratch.hold(value) for node, value in values}
        self._values = {node: for_autograd(tensor) for node, tensor in (twin.tensors | folded).items()}
        self._twins = twins
        self._other_values = twin.other_values
        self._state = {node: tensor for node, tensor in twin.tensors.items() if node in effects.volatile}
        self._stand_ins: Mapping[str, StandIn] = {}
        callees = {twins[node]: partial(self._layer, node.name, node.target) for node in layers}
        self._bind = compile_graph(twin.graph, twin.user_inputs, twin.user_outputs(), callees)

    def weight_of(self, layer: Node) -> Tensor | None:
        """None unless the layer reads a stored value as it is."""
        return self._values.get(arguments(self._twins[layer])["weight"])

    def _layer(self, name: str, op: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._stand_ins[name](args[0]) if name in self._stand_ins else None
        return op(*args, **kwargs) if result is None else result

    def __call__(self, case: Case, stand_ins: Mapping[str, StandIn], *, with_gradients: bool = False) -> list[Tensor]:
        """The tensors that it returns, and its state. Every call starts from the same state and random seed."""
        self._stand_ins = stand_ins
        cpu = torch.device("cpu")
        inputs = [value.clone() if isinstance(value, Tensor) else value for value in case.inputs]
        state = clone_together(self._state)
        with seeded(cpu, 0), full_precision(cpu), torch.set_grad_enabled(with_gradients):
            try:
                outputs = self._bind(self._values | self._other_values() | state)(*inputs)
            except (RuntimeError, IndexError) as error:
                raise UnusableInput(f"--inputs: the program fails on {case.label}: {first_line(error)}") from error
        return [output for output in (*outputs, *state.values()) if isinstance(output, Tensor)]
