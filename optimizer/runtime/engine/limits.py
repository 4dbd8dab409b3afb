"""What this machine can do at best, measured: multiplications a second, and bytes read a second."""

import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from frostfold.common.sizes import MIB
from frostfold.runtime.engine import memory
from frostfold.runtime.engine.native.compiler import compiler_for
from frostfold.runtime.engine.native.language import INT, Lanes, Pointer, Value, Variable, fma, loop, machine
from frostfold.runtime.engine.native.machine import this_machine
from frostfold.runtime.engine.native.threads import ROW_HEADER, Team, launcher_for

# Enough independent sums to hide the latency of a multiplication, and few enough for the registers.
_CHAINS = 12
_STEPS = 1_000_000
_TRIALS = 7
_SMALLEST_BLOCK, _LARGEST_BLOCK, _LEAST_READ = 64 * 1024, 512 * MIB, 64 * MIB
_PREFETCH_DISTANCE = 1024


def _added(sums: list[Variable]) -> Value:
    """A probe stores this, or LLVM would drop its work."""
    return sum((total.value for total in sums[1:]), sums[0].value)


def _multiply(team: Team, data: Pointer, steps: Value, _: Value) -> None:
    lanes = Lanes(machine().lanes)
    sums = [Variable((data + chain * lanes.count).load(lanes)) for chain in range(_CHAINS)]
    factor = data.load(lanes)
    for _step in loop(0, steps):
        for total in sums:
            total.value = fma(factor, factor, total.value)
    (data + (team.thread + _CHAINS) * lanes.count).store(_added(sums), lanes)


def _read(team: Team, data: Pointer, floats: Value, rounds: Value) -> None:
    lanes, line = Lanes(machine().lanes), 16
    first, end = team.share(floats // (4 * line))
    sums = [Variable(data.load(lanes)) for _ in range(0, 4 * line, lanes.count)]
    for _round in loop(0, rounds):
        for block in loop(first, end):
            for position, total in enumerate(sums):
                place = data + (block * (4 * line) + position * lanes.count)
                if position * lanes.count % line == 0:
                    (place + _PREFETCH_DISTANCE).prefetch()
                total.value += place.load(lanes)
    (data + first * (4 * line)).store(_added(sums), lanes)


def _emit(probe: Callable[..., None], row: Value, context: Value, thread: Value, threads: Value) -> None:
    slots = Pointer.at(row, INT)
    probe(Team(Pointer.at(context, INT), thread, threads), Pointer.at(slots[0]), slots[1], slots[2])


def _best_seconds(probe: Callable[..., None], size: int, counts: tuple[int, int], threads: int) -> float:
    target, data = this_machine(), memory.allocate(size).zero_()
    function = compiler_for(target).address_of(probe.__name__, 4, partial(_emit, probe))
    row = np.array([function, ROW_HEADER + 3, False, data.data_ptr(), *counts], np.int64)

    def seconds() -> float:
        start = time.perf_counter()
        launcher_for(target)(row.ctypes.data, 1, [], threads)
        return time.perf_counter() - start

    return min(seconds() for _ in range(_TRIALS))


@cache
def peak_flops(threads: int) -> float:
    """In fp32, with a multiplication and an addition counted as two."""
    flops = 2 * _CHAINS * this_machine().lanes * _STEPS * threads
    return flops / _best_seconds(_multiply, _SMALLEST_BLOCK, (_STEPS, 0), threads)


def bandwidth(size: int, threads: int) -> float:
    """Bytes a second when about this many are read over and over, so from whichever cache holds them."""
    return _bandwidth(min(max(1 << size.bit_length() >> 1, _SMALLEST_BLOCK), _LARGEST_BLOCK), threads)


@cache
def _bandwidth(size: int, threads: int) -> float:
    rounds = max(_LEAST_READ // size, 1)
    return size * rounds / _best_seconds(_read, size, (size // 4, rounds), threads)
