"""Runs layers of a lower precision in torch as the engine may run them, so that no verdict rests on the processor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from frostfold.analysis.effects import volatile_values
from frostfold.common.sizes import MIB
from frostfold.graph import marks
from frostfold.graph.input_rounding import LAYERS, with_rounded_input
from frostfold.graph.nodes import ancestors, byte_size, dtype, fake, operand, placeholders
from frostfold.graph.program import Program
from frostfold.graph.quantized import read_quantized
from frostfold.graph.scratch import Scratch
from frostfold.runtime.codegen import compile_steps, run_in_torch
from frostfold.runtime.provider import Compiled, Region

# Decoded weights beyond this many bytes would fill the scratch folder, and are decoded again on each call.
_MOST_HELD = 2048 * MIB


class MarkedLayers:
    """The provider that stands in for the engine. It serves the program that it was made from."""

    def __init__(self, program: Program) -> None:
        self._callees: dict[Node, Callable[..., Tensor]] = {}
        stored = _stored(program)
        for layer in filter(marks.LOW_PRECISION.is_on, _layers(program)):
            if rounding := with_rounded_input(layer, stored):
                self._callees[layer] = rounding
            elif dtype(layer) in (torch.bfloat16, torch.float16):
                self._callees[layer] = partial(_summed_in_fp32, layer.target)

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        return [[layer] for layer in self._callees]

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        return run_in_torch(region, self._callees)(weights)


def _summed_in_fp32(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Without instructions for 16 bits, this is also many times as fast as ATen's op."""
    args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
    result: Tensor = op(x.float(), *args, **kwargs)
    return result.to(x.dtype)


class DecodedWeights:
    """Decodes each quantized weight once, for all calls of all copies of one program. Most go to scratch files."""

    def __init__(self) -> None:
        self._scratch, self._room = Scratch(), _MOST_HELD
        self._by_position: dict[int, Tensor] = {}

    def put_into(self, program: Program) -> None:
        """Edits the program, so that its layers read decoded weights."""
        stored = _stored(program)
        for position, weight in enumerate(dict.fromkeys(operand(layer, 1) for layer in _layers(program))):
            if read_quantized(weight, stored) is None:
                continue
            steps = [node for node in ancestors([weight]) if node not in stored]
            if position not in self._by_position and byte_size(weight) <= self._room:
                self._room -= byte_size(weight)
                (value,) = compile_steps(steps, [], [weight], {})(program.tensors)()
                self._by_position[position] = self._scratch.hold(value)
            if position in self._by_position:
                buffer = program.add_buffer(weight.name, fake(weight), before=placeholders(program.graph)[0])
                program.tensors[buffer] = self._by_position[position]
                weight.replace_all_uses_with(buffer)
                for step in reversed(steps):
                    if not step.users:
                        program.graph.erase_node(step)


def _layers(program: Program) -> list[Node]:
    """On another device, `load` runs them as stock torch does."""
    return [node for node in program.graph.nodes if node.target in LAYERS and program.device_of(node) == "cpu"]


def _stored(program: Program) -> set[Node]:
    return program.tensors.keys() - volatile_values(program)
