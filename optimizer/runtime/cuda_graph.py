"""Runs a CUDA program of static shapes as one CUDA graph."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects
from frostfold.analysis.layouts import is_dense
from frostfold.common.errors import first_line
from frostfold.graph.devices import fp32_precisions
from frostfold.graph.nodes import fake, is_tensor, nodes_in, placeholders, symbols
from frostfold.graph.program import Program
from frostfold.runtime.codegen import Function, run_in_torch
from frostfold.runtime.cuda_capture import CudaGraph, WaitsForTheHost
from frostfold.runtime.provider import Compiled, Region

# Each graph holds the memory of a whole run.
_MOST_GRAPHS = 4


class CudaGraphs:
    """The provider that replays a whole program, or none of it."""

    def claim(self, program: Program, free: Sequence[Node]) -> list[Sequence[Node]]:
        is_whole = len(free) == sum(node.op == "call_function" for node in program.graph.nodes)
        return [free] if free and is_whole and is_on_one_gpu(program) and can_replay(program) else []

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        return Replay(run_in_torch(region)(weights), fake(region.outputs[0]).device)


def is_on_one_gpu(program: Program) -> bool:
    devices = {fake(node).device for node in program.graph.nodes if is_tensor(node)}
    return [device.type for device in devices] == ["cuda"]


def can_replay(program: Program) -> bool:
    """Whether every call launches the same kernels, and touches no memory of the caller's but to read inputs."""
    effects, outputs = Effects(program), nodes_in(program.user_outputs())
    if any(node in effects.volatile or node in effects.returned for node in placeholders(program.graph)):
        return False
    if not outputs or not all(is_tensor(node) and fake(node).layout == torch.strided for node in outputs):
        return False
    return not any(symbols(fake(node)) or ops.is_opaque(node) or ops.is_random(node) for node in program.graph.nodes)


class Replay:
    """Captures each kind of call when it first comes. Any call that has no graph runs op by op."""

    def __init__(self, run: Function, device: torch.device) -> None:
        self._run, self._device, self._lock = run, device, threading.Lock()
        self._graphs: dict[Hashable, CudaGraph] = {}
        self._may_capture = True

    def __call__(self, *inputs: Any) -> list[Any]:
        # Inside the caller's own capture a replay raises, and the ops become part of the caller's graph.
        if torch.cuda.is_current_stream_capturing():
            return self._run(*inputs)
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        # All that a graph has built in, and that the program's own checks of its inputs leave open.
        kind = (*fp32_precisions(self._device), *((type(x), x.dtype, x.device, x.stride()) for x in tensors))
        if graph := self._graphs.get(kind):
            with self._lock:
                return graph.replay(tensors)
        # First, so that a call that is at fault raises its own error, and counts as no failed capture.
        outputs = self._run(*inputs)
        if self._may_capture and all(map(self._can_be_buffered, tensors)):
            with self._lock:
                if self._may_capture and kind not in self._graphs:
                    self._capture(kind, inputs)
        return outputs

    def _can_be_buffered(self, value: Tensor) -> bool:
        """Only the copy of a dense tensor has its strides, on which those of the outputs may depend."""
        return type(value) is Tensor and value.device == self._device and is_dense(value)

    def _capture(self, kind: Hashable, inputs: Sequence[Any]) -> None:
        self._may_capture = False
        try:
            with torch.inference_mode(False):  # later calls may be outside it, and must still write these
                copies = [value.detach().clone() if isinstance(value, Tensor) else value for value in inputs]
            buffers = [value for value in copies if isinstance(value, Tensor)]
            self._graphs[kind] = CudaGraph(lambda: self._run(*copies), buffers, self._device)
        except WaitsForTheHost:
            return
        except RuntimeError as error:
            message = f"This program runs op by op, since it cannot be a CUDA graph: {first_line(error)}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            self._may_capture = len(self._graphs) < _MOST_GRAPHS
