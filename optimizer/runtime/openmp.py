"""Finds the OpenMP runtime that torch itself has loaded. A second one would fight it for the cores, or abort."""

import ctypes
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

_SOFT_PAUSE = 1


@dataclass(frozen=True)
class OpenMp:
    """`parallel` calls a function with one pointer on so many threads. The rest are addresses, for native code."""

    parallel: Callable[[int, Any, int], None]
    thread_number: int
    thread_count: int
    yield_thread: int


@cache
def torchs_openmp() -> OpenMp:
    """Raises `OSError` or `AttributeError` if this build of torch has none that we can use.

    From the first call on, its threads are stopped before each fork. They start again when they are next needed.
    """
    if sys.platform == "win32":
        return _intel_runtime()
    return _gnu_interface()


def _gnu_interface() -> OpenMp:
    """GNU's runtime on Linux, and LLVM's on macOS. A symbol is looked up in all that torch's own library links to."""
    library = ctypes.CDLL(torch._C.__file__)
    if sys.platform == "linux":  # in a child, GNU's runtime would wait for threads that are not there
        os.register_at_fork(before=partial(library.omp_pause_resource_all, _SOFT_PAUSE))
    start = library.GOMP_parallel
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None

    def parallel(function: int, argument: Any, threads: int) -> None:
        start(function, argument, threads, 0)

    return _with_services(parallel, library, library.sched_yield)


def _intel_runtime() -> OpenMp:
    """On Windows it has Microsoft's interface in the place of GNU's."""
    name, kernel = "libiomp5md.dll", ctypes.CDLL("kernel32")
    kernel.GetModuleHandleW.restype = ctypes.c_void_p
    handle = kernel.GetModuleHandleW(name)
    if not handle:
        raise OSError(f"torch has not loaded {name}")
    library = ctypes.CDLL(name, handle=handle)
    set_threads, start = library._vcomp_set_num_threads, library._vcomp_fork
    start.argtypes, start.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p), None

    def parallel(function: int, argument: Any, threads: int) -> None:
        set_threads(threads)  # for the next region only
        start(True, 1, function, argument)

    return _with_services(parallel, library, kernel.SwitchToThread)


def _with_services(parallel: Callable[[int, Any, int], None], library: ctypes.CDLL, yield_thread: Any) -> OpenMp:
    services = (library.omp_get_thread_num, library.omp_get_num_threads, yield_thread)
    return OpenMp(parallel, *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in services))
