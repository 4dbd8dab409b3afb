"""`bench`: the latency of several programs, measured in turns so that a noisy moment touches all alike."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.graph.devices import finishing
from frostfold.graph.sample_inputs import InputMaker
from frostfold.report.records import Benchmark, Timing
from frostfold.runtime.module import LoadedProgram
from frostfold.serialization.checkpoint import require_data
from frostfold.serialization.placement import inputs_on_own_device, on_own_device
from frostfold.serialization.reader import read

_ROUNDS = 7
_PROFILED_CALLS = 5


def interleave(calls: Sequence[Callable[[], Any]], seconds: float, pause: float = 0.0) -> list[list[float]]:
    """Milliseconds for each call of each function, in about `seconds` for each.

    Every turn starts with an untimed call. `pause` lets the threads of another runtime stop spinning first.
    """
    samples: list[list[float]] = [[] for _ in calls]
    for round_ in range(_ROUNDS):
        for position in range(len(calls)):
            turn = (position + round_) % len(calls)
            time.sleep(pause)
            calls[turn]()
            deadline = time.perf_counter() + seconds / _ROUNDS
            while True:
                start = time.perf_counter()
                calls[turn]()
                end = time.perf_counter()
                samples[turn].append((end - start) * 1e3)
                if end > deadline:
                    break
    return samples


def bench(
    *paths: StrPath,
    inputs: StrPath | None = None,
    seconds: float = 3.0,
    threads: int | None = None,
    per_op: bool = False,
    imports: Any = (),
    trust_pickle: bool = False,
) -> Benchmark:
    """Time programs as `load` runs them, on the first one's example or on `inputs`."""
    import_modules(imports)
    maker = InputMaker(read(Path(paths[0]), trust_pickle=trust_pickle))
    flat = maker.typical(inputs)
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads or usual_threads)
    try:
        calls, load_seconds = [], []
        for path in paths:
            start = time.perf_counter()
            program = require_data(read(Path(path), trust_pickle=trust_pickle))
            module = LoadedProgram(on_own_device(program))
            load_seconds.append(time.perf_counter() - start)
            try:
                args, kwargs = maker.calling.unflatten_inputs(inputs_on_own_device(program, flat))
                calls.append(finishing(partial(module, *args, **kwargs), program.device))
                calls[-1]()
            except (ValueError, RuntimeError, IndexError) as error:
                raise UnusableInput(f"{path} fails on these inputs: {first_line(error)}") from error
        timings = []
        for path, call, loading, samples in zip(paths, calls, load_seconds, interleave(calls, seconds), strict=True):
            low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
            ops = _by_op(call) if per_op else {}
            timings.append(Timing(str(path), statistics.median(samples), low, high, len(samples), loading, ops))
        return Benchmark(torch.get_num_threads(), timings)
    finally:
        torch.set_num_threads(usual_threads)


def _by_op(call: Callable[[], Any]) -> dict[str, float]:
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        for _ in range(_PROFILED_CALLS):
            call()
    microseconds: Counter[str] = Counter()
    for event in profile.function_events:
        if event.cpu_parent is None:
            microseconds[event.name.removeprefix("aten::").replace("::", ".")] += event.cpu_time_total
    return {name: total / _PROFILED_CALLS / 1e3 for name, total in microseconds.most_common()}
