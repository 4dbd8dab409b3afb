"""Runs a table of kernel calls on torch's own OpenMP threads. A second pool would fight those for the cores."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from frostfold.runtime.engine.native.compiler import compiler_for
from frostfold.runtime.engine.native.language import (
    INT,
    INT32,
    Operand,
    Pointer,
    Value,
    Variable,
    call,
    clock,
    loop,
    pause,
    repeat_while,
    when,
)
from frostfold.runtime.engine.native.machine import Machine
from frostfold.runtime.openmp import torchs_openmp

# The context of one call is an array of integers. The barrier's counter has a cache line to itself.
_TABLE, _STEPS, _CLOCK, _IS_PARALLEL, _THREAD_NUMBER, _THREAD_COUNT, _YIELD, _GAVE_UP = range(8)
_ARRIVALS, _BASES = 16, 24
#: A row of the table starts with the kernel's address, the row's length, and whether the threads wait for each other
#: after it. Its arguments follow.
ROW_HEADER = 3
_SPINS_BEFORE_YIELDING = 2000


@dataclass(frozen=True)
class Team:
    """The threads that run a kernel, as one of them sees it."""

    context: Pointer
    thread: Value
    threads: Value

    def base(self, index: Value) -> Value:
        return self.context[index + _BASES]

    def share(self, work: Operand) -> tuple[Value, Value]:
        """The start and the end of this thread's part."""
        return self.thread * work // self.threads, (self.thread + 1) * work // self.threads

    def give_up(self) -> None:
        """Has torch compute the whole region again. The kernel goes on, and must stay within its buffers."""
        self.context[_GAVE_UP] = 1

    def barrier(self) -> None:
        """OpenMP's own makes a system call each time."""
        with when(self.threads > 1):
            arrivals = self.context + _ARRIVALS
            everyone = (arrivals.increment_atomically() // self.threads + 1) * self.threads
            spins = Variable(0)
            for _ in repeat_while(lambda: arrivals.load_atomically() < everyone):
                pause()
                spins.value += 1
                with when(spins.value > _SPINS_BEFORE_YIELDING):
                    call(self.context[_YIELD])


def _emit_driver(address: Value) -> None:
    context = Pointer.at(address, INT)
    thread, threads = Variable(0), Variable(1)
    with when(context[_IS_PARALLEL] > 0):  # the team can be smaller than was asked for
        thread.value = call(context[_THREAD_NUMBER], result=INT32).cast("zext", INT)
        threads.value = call(context[_THREAD_COUNT], result=INT32).cast("zext", INT)
    team, row = Team(context, thread.value, threads.value), Variable(context[_TABLE])

    def stamp(position: Operand) -> None:
        with when((context[_CLOCK] > 0) & team.thread.equals(0)):
            Pointer.at(context[_CLOCK], INT)[position] = clock()

    stamp(0)
    for step in loop(0, context[_STEPS]):
        header = Pointer.at(row.value, INT)
        call(header[0], header + ROW_HEADER, context, team.thread, team.threads)
        with when((header[2] | context[_CLOCK]) > 0):
            team.barrier()
        stamp(step + 1)
        row.value = (header + header[1]).address()


class Launcher:
    """Making one raises `OSError` or `AttributeError` if this build of torch has no OpenMP that we can use."""

    def __init__(self, machine: Machine) -> None:
        openmp = torchs_openmp()
        self._parallel = openmp.parallel
        addresses = (openmp.thread_number, openmp.thread_count, openmp.yield_thread)
        self._constant_part = [*addresses, *[0] * (_BASES - _GAVE_UP)]
        self._driver = compiler_for(machine).address_of("driver", 1, _emit_driver)
        self._serial = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._driver)

    def __call__(self, table: int, steps: int, bases: Sequence[int], threads: int, stamps: int = 0) -> bool:
        """Returns whether no kernel gave up. ctypes releases the GIL. `stamps` gets the clock after each step."""
        context = (ctypes.c_int64 * (_BASES + len(bases)))()
        context[:] = [table, steps, stamps, threads > 1, *self._constant_part, *bases]
        if threads > 1:
            self._parallel(self._driver, context, threads)
        else:
            self._serial(context)
        return not context[_GAVE_UP]


@cache
def launcher_for(machine: Machine) -> Launcher:
    return Launcher(machine)
