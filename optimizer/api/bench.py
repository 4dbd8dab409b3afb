"""`bench`: the latency of several programs, measured in turns so that a noisy moment touches all alike."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from frostfold.api.contestants import Contestant, as_loaded, in_stock_torch
from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.given_inputs import Inputs
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.files.mapping import releasing_files
from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import processor_name
from frostfold.graph.sample_inputs import InputMaker
from frostfold.report.records import Benchmark, Timing
from frostfold.runtime.profile import profile
from frostfold.runtime.startup import EngineChoice, engine_choice
from frostfold.serialization.checkpoint import require_data
from frostfold.serialization.reader import read

_ROUNDS = 7
# A median needs a few rounds, so slow programs get these even if that takes longer than was asked, up to a point.
_FEW_ROUNDS, _SECONDS_FOR_FEW = 3, 6.0
_PROFILED_CALLS = 9
# Torch's threads meet after every op, so waiting for a core slows it down far more than it does the engine.
_BUSY_SHARE = 0.1


def interleave(
    calls: Sequence[Callable[[], Any]],
    seconds: float,
    pause: float = 0.0,
    *,
    rounds: int = _ROUNDS,
    rewinds: Sequence[Callable[[], None]] = (),
) -> list[list[float]]:
    """Milliseconds for each call of each function, in about `seconds` for each.

    `pause` lets the threads of another runtime stop spinning before a turn. A function's rewind runs before each call.
    """

    def timed(turn: int) -> float:
        if rewinds:
            rewinds[turn]()
        start = time.perf_counter()
        calls[turn]()
        return (time.perf_counter() - start) * 1e3

    samples: list[list[float]] = [[] for _ in calls]
    for round_ in range(rounds):
        for position in range(len(calls)):
            turn = (position + round_) % len(calls)
            time.sleep(pause)
            deadline = time.perf_counter() + seconds / rounds
            first, later = timed(turn), []
            while time.perf_counter() < deadline:
                later.append(timed(turn))
            # The first call refills the processor's caches. It counts only if it took the whole turn.
            samples[turn] += later or [first]
    return samples


def race(
    contestants: Sequence[Contestant], seconds: float, seconds_of_a_round: float
) -> tuple[list[list[float]], bool]:
    """The samples of `interleave`, and whether the machine was busy. Slow programs get fewer rounds."""
    in_time = min(_ROUNDS, seconds * len(contestants) / seconds_of_a_round)
    rounds = int(max(in_time, min(_FEW_ROUNDS, _SECONDS_FOR_FEW / seconds_of_a_round), 1))
    calls, rewinds = [each.call for each in contestants], [each.rewind for each in contestants]
    start, waited = time.perf_counter(), _seconds_without_a_core()
    samples = interleave(calls, seconds, rounds=rounds, rewinds=rewinds)
    return samples, _seconds_without_a_core() - waited > _BUSY_SHARE * (time.perf_counter() - start)


def _seconds_without_a_core() -> float:
    """How long this process's threads have been ready to run, and had to wait. Only Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


@releasing_files()
def bench(
    *paths: StrPath,
    inputs: Inputs | None = None,
    engine: EngineChoice = "auto",
    seconds: float = 3.0,
    threads: int | None = None,
    per_op: bool = False,
    min_speedup: float | None = None,
    imports: str | Iterable[str] = (),
    trust_pickle: bool = False,
) -> Benchmark:
    """Time programs as `load` runs them, on the first one's example or on the first call of `inputs`.

    With `min_speedup`, the first of two programs runs in stock torch, and the result says whether the second passed.
    """
    chosen = engine_choice(engine)
    _require_programs(paths, min_speedup)
    import_modules(imports)
    maker = InputMaker(read(Path(paths[0]), trust_pickle=trust_pickle))
    args, kwargs = maker.calling.unflatten_inputs(maker.typical(inputs))
    runners = ["load"] * len(paths) if min_speedup is None else ["stock", "load"]
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads or usual_threads)
    try:
        entries = [_Entry(*pair, args, kwargs, chosen, trust_pickle) for pair in zip(paths, runners, strict=True)]
        one_round = sum(each.first_call for each in entries)
        samples, was_busy = race([each.contestant for each in entries], seconds, one_round)
        timings = [each.timing(times, per_op=per_op) for each, times in zip(entries, samples, strict=True)]
        speedup = timings[0].median / timings[-1].median
        processor, passed = processor_name(entries[-1].contestant.device), speedup >= (min_speedup or 0)
        return Benchmark(torch.get_num_threads(), timings, processor, speedup, min_speedup, passed, was_busy)
    finally:
        torch.set_num_threads(usual_threads)


def _require_programs(paths: Sequence[StrPath], min_speedup: float | None) -> None:
    if not paths:
        raise UnusableInput("bench takes at least one program.")
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise UnusableInput(f"--min-speedup takes a number above zero, such as 1.5, not '{min_speedup}'.")
    if min_speedup is not None and len(paths) != 2:
        raise UnusableInput("--min-speedup compares two programs: the original, and then the optimized one.")


class _Entry:
    """A program that has been called once on these arguments."""

    def __init__(
        self, path: StrPath, runner: str, args: Any, kwargs: Any, engine: EngineChoice, trust_pickle: bool
    ) -> None:
        self._path, self._runner = path, runner
        start = time.perf_counter()
        program = require_data(read(Path(path), trust_pickle=trust_pickle))
        try:
            flat = CallingConvention(program).flatten(args, kwargs)
            self.contestant = in_stock_torch(program, flat) if runner == "stock" else as_loaded(program, flat, engine)
            self._load_seconds = time.perf_counter() - start
            self.first_call = self.contestant.seconds_of_a_call()
        except (ValueError, RuntimeError, IndexError, AssertionError) as error:
            raise UnusableInput(f"{path} fails on these inputs: {first_line(error)}") from error

    def timing(self, samples: list[float], *, per_op: bool) -> Timing:
        steps = profile(self.contestant.executable(), self.contestant.kernels(_PROFILED_CALLS)) if per_op else []
        by_op: dict[str, float] = defaultdict(float)
        for step in steps:
            by_op[step.op] += step.milliseconds
        ops = dict(sorted(by_op.items(), key=lambda item: -item[1]))
        low, median, high = np.percentile(samples, [10, 50, 90]).tolist()
        return Timing(str(self._path), median, low, high, len(samples), self._load_seconds, ops, steps, self._runner)
