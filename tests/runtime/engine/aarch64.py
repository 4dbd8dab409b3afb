"""A pytest plugin for `make test-aarch64`: compiles the kernels for aarch64, and runs them in an emulator on Linux.

The emulator is Unicorn, which is QEMU's processor as a library. It works on this process's own memory, so the tests'
buffers and guard pages serve as they are. Threads take turns at barriers, so no fault in memory ordering can show.
"""

import ctypes
from collections import deque
from pathlib import Path

import pytest
import unicorn
from llvmlite import binding as llvm
from unicorn import arm64_const as arm

from frostfold.runtime.engine.native import machine, threads
from frostfold.runtime.openmp import OpenMp

# Seeds that ask for an older x86 get an older processor here too: a Raspberry Pi 4's in the place of a Graviton 2.
PROCESSORS = {"": "neoverse-n1", "avx2": "cortex-a72", "sse": "cortex-a72"}
# No memory is at these addresses, so a call of one stops the emulator.
THREAD_NUMBER, THREAD_COUNT, YIELD, FINISHED = range(0x100, 0x500, 0x100)
STACK_BYTES = 512 * 1024  # as a secondary thread has on macOS


def accessible_memory():
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights = line.split()[:2]
        start, end = (int(address, 16) for address in span.split("-"))
        flags = zip(rights, (unicorn.UC_PROT_READ, unicorn.UC_PROT_WRITE, unicorn.UC_PROT_EXEC), strict=False)
        if allowed := sum(flag for right, flag in flags if right != "-"):
            yield start, end, allowed


class Thread:
    def __init__(self, function, argument, number, count):
        self._answers = {THREAD_NUMBER: number, THREAD_COUNT: count, YIELD: 0}
        self._stack, self._next = ctypes.create_string_buffer(STACK_BYTES), function
        self._memory = list(accessible_memory())
        self._cpu = cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._map)
        cpu.reg_write(arm.UC_ARM64_REG_SP, (ctypes.addressof(self._stack) + STACK_BYTES) // 16 * 16)
        cpu.reg_write(arm.UC_ARM64_REG_X0, ctypes.addressof(argument))
        cpu.reg_write(arm.UC_ARM64_REG_LR, FINISHED)

    def _map(self, cpu, access, address, *_):
        for start, end, allowed in self._memory:
            if start <= address < end:
                cpu.mem_map_ptr(start, end - start, allowed, start)
                return True
        return False

    def run_until_it_waits(self):
        """Returns whether it has finished."""
        while True:
            try:
                self._cpu.emu_start(self._next, FINISHED)
            except unicorn.UcError:
                if self._cpu.reg_read(arm.UC_ARM64_REG_PC) not in (*self._answers, FINISHED):
                    raise
            called = self._cpu.reg_read(arm.UC_ARM64_REG_PC)
            if called == FINISHED:
                return True
            self._cpu.reg_write(arm.UC_ARM64_REG_X0, self._answers[called])
            self._next = self._cpu.reg_read(arm.UC_ARM64_REG_LR)
            if called == YIELD:
                return False


def parallel(function, argument, count):
    waiting = deque(Thread(function, argument, number, count) for number in range(count))
    while waiting:
        thread = waiting.popleft()
        if not thread.run_until_it_waits():
            waiting.append(thread)


class EmulatingLauncher(threads.Launcher):
    def __init__(self, target):
        super().__init__(target)
        self._serial = lambda context: parallel(self._driver, context, 1)


@pytest.fixture(autouse=True, scope="session")
def on_aarch64():
    def emulated(limit):
        return machine.Machine("aarch64-unknown-linux-gnu", PROCESSORS[limit], "", lanes=4, registers=32)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "_machine", emulated)
        patch.setattr(threads, "torchs_openmp", lambda: OpenMp(parallel, THREAD_NUMBER, THREAD_COUNT, YIELD))
        patch.setattr(threads, "Launcher", EmulatingLauncher)
        yield
