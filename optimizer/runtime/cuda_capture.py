"""Captures one run of a function as a CUDA graph. Whatever fails, torch is left as the caller had it."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from frostfold.graph.tensors import clone_together, same_bits

Run = Callable[[], list[Tensor]]

# The first runs load kernels and choose algorithms, for which they may wait.
_WARM_UPS = 2
_SYNC_WARNING = "called a synchronizing CUDA operation"
# Torch allows one capture at a time in a process.
_capturing = threading.Lock()


class WaitsForTheHost(Exception):
    """The run reads a value back, or copies one from the host. A graph cannot record that."""


class CudaGraph:
    """Making one raises `WaitsForTheHost`, or `RuntimeError` if the capture fails or its result is not the run's."""

    def __init__(self, run: Run, buffers: Sequence[Tensor], device: torch.device) -> None:
        """`run` reads its inputs from `buffers`."""
        self._buffers, self._device = buffers, device
        with _capturing, torch.cuda.device(device):
            self._done = torch.cuda.Event()
            callers, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(callers)
            try:
                with torch.cuda.stream(side):
                    expected = _warm_up(run)
                    self._graph, self._outputs = _capture(run, device)
            finally:
                callers.wait_stream(side)
            self._graph.replay()
            if not all(map(same_bits, self._outputs, expected)):
                raise RuntimeError("its replay gives another result than its ops do")

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """For one thread at a time. A call on another stream waits until this one has copied its outputs away."""
        with torch.cuda.device(self._device):
            self._done.wait()
            for buffer, given in zip(self._buffers, inputs, strict=True):
                buffer.copy_(given)
            self._graph.replay()
            outputs = clone_together(dict(enumerate(self._outputs)))
            self._done.record()
        return list(outputs.values())


def _warm_up(run: Run) -> list[Tensor]:
    for _ in range(_WARM_UPS):
        results = run()
    if _waits_for_the_host(run):
        raise WaitsForTheHost
    return results


def _waits_for_the_host(run: Run) -> bool:
    """Torch's debug mode is the whole process's. Set to "error", it would make the waits of other threads raise."""
    waiting_threads: set[int] = set()
    usual_mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note_wait(message: Warning | str, *details: Any, **named: Any) -> None:
        if _SYNC_WARNING in str(message):
            waiting_threads.add(threading.get_ident())
        else:
            show(message, *details, **named)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = note_wait
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _WithPythonWarnings.apply(run)  # type: ignore[no-untyped-call]
        finally:
            torch.cuda.set_sync_debug_mode(usual_mode)
    return threading.get_ident() in waiting_threads


class _WithPythonWarnings(torch.autograd.Function):
    """Inside `apply`, the warnings of `torch.ops` become Python's. Elsewhere torch only prints them."""

    @staticmethod
    def forward(context: Any, run: Run) -> None:
        run()


def _capture(run: Run, device: torch.device) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """On the current stream. `torch.cuda.graph` would not leave its own after a failure."""
    pool = torch.cuda.graph_pool_handle()
    try:
        return _record(run, pool)
    except RuntimeError:
        # A capture that CUDA has voided leaves the allocator and the random generator capturing.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        # Only a capture that ends well resets the generator.
        _record(lambda: [torch.zeros(1, device=device)], torch.cuda.graph_pool_handle())
        raise


def _record(run: Run, pool: Any) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, run()
    finally:
        graph.capture_end()
