"""Runs a model on the engine alone, with an unreadable page beside every buffer, and holds it to eager PyTorch."""

import copy
import ctypes
import math
import mmap
import sys
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from frostfold.runtime.engine import memory, planner
from frostfold.runtime.engine.provider import Engine
from frostfold.runtime.executable import Executable
from frostfold.runtime.provider import Region
from frostfold.serialization.exported import from_exported
from tests.support import export

PAGE = mmap.PAGESIZE
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def forbid_page(address):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.CDLL("kernel32").VirtualProtect(address, ctypes.c_size_t(PAGE), no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), 0) == 0


class GuardedMemory:
    """Every buffer lies against a guard page: at its end, or with `at_start` at its start. All hold NaNs at first."""

    def __init__(self, at_start):
        self._at_start, self._layouts, self._arenas = at_start, {}, []

    def install(self, monkeypatch):
        monkeypatch.setattr(memory, "place", self._place)
        monkeypatch.setattr(memory, "with_room", lambda sizes: sizes)
        monkeypatch.setattr(memory, "arena", self._arena)
        monkeypatch.setattr(memory, "allocate", self.bytes)
        monkeypatch.setattr(
            planner.Layout, "new", lambda layout: self.tensor(layout.sizes, layout.strides, layout.dtype)
        )

    def _spread(self, sizes):
        offsets, guards, end = [], [0], PAGE
        for size in sizes:
            pages = math.ceil(size / PAGE) * PAGE
            offsets.append(end if self._at_start else end + pages - size)
            guards.append(end + pages)
            end += pages + PAGE
        return offsets, guards, end

    def _map(self, guards, total):
        block = torch.frombuffer(mmap.mmap(-1, total, access=mmap.ACCESS_COPY), dtype=torch.uint8).fill_(255)
        for guard in guards:
            forbid_page(ctypes.c_void_p(block.data_ptr() + guard))
        return block

    def _place(self, lifetimes):
        offsets, guards, total = self._spread([size for _, _, size in lifetimes])
        while total in self._layouts:  # the total is all that `arena` is told
            total += PAGE
        self._layouts[total] = guards
        return offsets, total

    def _arena(self, total):
        self._arenas = [self._map(self._layouts[total], total)]
        return self._arenas[0].data_ptr()

    def bytes(self, size):
        (offset,), guards, total = self._spread([size])
        return self._map(guards, total)[offset : offset + size]

    def tensor(self, sizes, strides, dtype):
        return self.bytes(math.prod(sizes) * dtype.itemsize).view(dtype).as_strided(sizes, strides)

    def copy(self, tensor):
        return self.tensor(tensor.shape, torch.empty_like(tensor).stride(), tensor.dtype).copy_(tensor)


class OnEngine:
    """A model on the engine, without the check at load that would hide a wrong kernel."""

    def __init__(self, model, *example, dynamic=None, decomposed=False, guarded=None, edit=lambda program: None):
        self.model, self._guarded = copy.deepcopy(model), guarded
        self.engine = Engine()
        program = from_exported(export(model, *example, dynamic=dynamic, decomposed=decomposed))
        edit(program)
        self.executable = Executable(program, [self.engine])
        self.regions = [self.executable.values[region] for region in self.executable.regions]
        self.kernels = Counter(step.kernel.label for each in self.regions for step in each.lowered.schedule.steps)
        nodes = (step for step in self.executable.steps if not isinstance(step, Region))
        self.left = [str(node.target) for node in nodes if node.op == "call_function"]

    def __call__(self, *inputs):
        return self.executable(inputs, {})

    def natively(self, *inputs):
        """Fails if any region would go to torch."""

        def insisting(region):
            def run(*operands):
                assert region.native(operands) is not None, "torch would compute this call"
                region(*operands)  # the first call may run in torch, to learn the layouts of its results
                return region(*operands)

            return run

        if self._guarded:
            inputs = tree_map_only(torch.Tensor, self._guarded.copy, inputs)
        function = self.executable.bound_to({each.region: insisting(each) for each in self.regions})
        return self.executable.run(function, inputs)

    def check(self, *inputs, tolerance=None):
        with torch.no_grad():
            expected = tree_leaves(self.model(*inputs))
        for position, (actual, wanted) in enumerate(zip(self.natively(*inputs), expected, strict=True)):
            assert_close(actual, wanted, tolerance, f"output {position}")


def assert_close(actual, expected, tolerance=None, what="the output"):
    tolerance = TOLERANCES.get(expected.dtype, 0) if tolerance is None else tolerance
    finite = expected.double().nan_to_num(0, 0, 0).abs()
    scale = float(finite[finite < 1e8].max()) if (finite < 1e8).any() else 0.0
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
