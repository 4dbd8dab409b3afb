"""Runs a CUDA program of static shapes as one CUDA graph."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects
from frostfold.graph.nodes import fake, is_tensor, nodes_in, packet, placeholders, symbols
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_together, materialized_strides
from frostfold.runtime.codegen import Function, run_in_torch
from frostfold.runtime.provider import Compiled, Region

_WARM_UPS = 3
# These read a value back to the host, which a capture cannot record.
_WAITS_FOR_THE_DEVICE = (
    "linalg_",
    "equal",
    "is_nonzero",
    "item",
    "_local_scalar_dense",
    "one_hot",
    "repeat_interleave",
)


class CudaGraphs:
    """The provider that replays a whole program, or none of it."""

    def claim(self, program: Program, free: Sequence[Node]) -> list[Sequence[Node]]:
        is_whole = len(free) == sum(node.op == "call_function" for node in program.graph.nodes)
        return [free] if free and is_whole and is_on_gpu(program) and can_replay(program) else []

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        return Replay(run_in_torch(region)(weights), list(map(fake, region.inputs)))


def is_on_gpu(program: Program) -> bool:
    return all(fake(node).device.type == "cuda" for node in program.graph.nodes if is_tensor(node))


def can_replay(program: Program) -> bool:
    """Whether every call launches the same kernels, and touches no memory of the caller's but to read inputs."""
    effects = Effects(program)
    if any(node in effects.volatile or node in effects.returned for node in placeholders(program.graph)):
        return False
    if not all(map(is_tensor, nodes_in(program.user_outputs()))):
        return False
    return not any(
        symbols(fake(node))
        or ops.is_opaque(node)
        or ops.is_random(node)
        or (node.op == "call_function" and _waits(packet(node).__name__))
        for node in program.graph.nodes
    )


def _waits(name: str) -> bool:
    return name.startswith(_WAITS_FOR_THE_DEVICE) and name != "linalg_vector_norm"


class CudaGraph:
    """One captured run. Nothing else in this file needs a GPU."""

    def __init__(self, run: Function, inputs: list[Any], device: torch.device) -> None:
        self._device, self._graph, self._done = device, torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.device(device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(_WARM_UPS):
                    run(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self.outputs = run(*inputs)

    def between(self, fill: Callable[[], None], drain: Callable[[], list[Any]]) -> list[Any]:
        """A call on another stream waits until this one has copied its outputs away."""
        with torch.cuda.device(self._device):
            torch.cuda.current_stream().wait_event(self._done)
            fill()
            self._graph.replay()
            outputs = drain()
            self._done.record()
        return outputs


class Replay:
    """Captures on the first call. Inputs of another dtype or device, and a failed capture, take the plain path."""

    def __init__(self, run: Function, expected: Sequence[Any]) -> None:
        self._run, self._lock = run, threading.Lock()
        self._expected = {index: like for index, like in enumerate(expected) if isinstance(like, Tensor)}
        self._graph: CudaGraph | None = None
        self._buffers: dict[int, Tensor] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        with self._lock:
            given = ((inputs[index], like) for index, like in self._expected.items())
            if self._expected and all((x.dtype, x.device) == (like.dtype, like.device) for x, like in given):
                graph = self._graph or self._capture(inputs)
                if graph is not None:
                    return graph.between(lambda: self._fill(inputs), lambda: _copies(graph.outputs))
        return self._run(*inputs)

    def _capture(self, inputs: Sequence[Any]) -> CudaGraph | None:
        with torch.inference_mode(False):  # later calls may be outside it, and must still write these
            for index, like in self._expected.items():
                strides = materialized_strides(like.shape, like.stride())
                self._buffers[index] = torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
        self._fill(inputs)
        static = [self._buffers.get(index, value) for index, value in enumerate(inputs)]
        try:
            self._graph = CudaGraph(self._run, static, next(iter(self._buffers.values())).device)
        except RuntimeError:
            self._expected = {}
        return self._graph

    def _fill(self, inputs: Sequence[Any]) -> None:
        for index, buffer in self._buffers.items():
            buffer.copy_(inputs[index])


def _copies(outputs: list[Any]) -> list[Any]:
    """The next replay overwrites the graph's own outputs."""
    copies = clone_together({index: value for index, value in enumerate(outputs) if isinstance(value, Tensor)})
    return [copies.get(index, value) for index, value in enumerate(outputs)]
