"""The memory that kernels work in: blocks for constants, and an arena for each thread's temporaries."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostfold.common.sizes import MIB
from frostfold.runtime.engine.plan.sizes import round_up

ALIGNMENT = 64
_HUGE_PAGE = 2 * MIB

_arenas = threading.local()


def allocate(size: int) -> Tensor:
    """Bytes in huge pages where the system has them: those are quicker to fault in, and to stream through."""
    if size < _HUGE_PAGE:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    start = -block.data_ptr() % _HUGE_PAGE
    return block[start : start + size]


def in_huge_pages(tensor: Tensor) -> Tensor:
    """For a new tensor of torch's own. A large one is mapped afresh, and small pages would take long to fault in."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start, end = round_up(tensor.data_ptr(), mmap.PAGESIZE), tensor.data_ptr() + tensor.nbytes
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor


def arena(size: int) -> int:
    """The address of at least this many bytes. Regions never nest, so all that one thread calls share them."""
    block: Tensor | None = getattr(_arenas, "block", None)
    if block is None or block.numel() < size:
        block = _arenas.block = allocate(size)
    return block.data_ptr()


def with_room(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Rounded up by a kilobyte or an eighth at most, so that calls of nearly one size can share a placement."""
    steps = np.int64(1) << np.maximum(np.frexp(sizes)[1] - 4, 10)
    rounded: NDArray[np.int64] = (sizes + steps - 1) & -steps
    return rounded


def place(lifetimes: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Offsets for buffers of (first step, last step, bytes), in order of their first steps, and the bytes in all."""
    offsets, total = [], 0
    live: list[tuple[int, int, int]] = []
    for first, last, size in lifetimes:
        live = sorted(entry for entry in live if entry[2] >= first)
        start, size = 0, round_up(size, ALIGNMENT)
        for other_start, other_end, _ in live:
            if start + size <= other_start:
                break
            start = other_end
        live.append((start, start + size, last))
        offsets.append(start)
        total = max(total, start + size)
    return offsets, total
