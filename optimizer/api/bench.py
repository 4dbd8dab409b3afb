"""`bench`: the latency of several programs, measured in turns so that a noisy moment touches all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.given_inputs import Inputs
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_modules
from frostfold.files.mapping import releasing_files
from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import finishing
from frostfold.graph.sample_inputs import InputMaker
from frostfold.report.records import Benchmark, Timing
from frostfold.runtime.module import LoadedProgram
from frostfold.runtime.profile import profile
from frostfold.runtime.startup import EngineChoice, engine_choice
from frostfold.serialization.checkpoint import require_data
from frostfold.serialization.placement import inputs_on_own_device, on_own_device
from frostfold.serialization.reader import read

_ROUNDS = 7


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


@releasing_files()
def bench(
    *paths: StrPath,
    inputs: Inputs | None = None,
    engine: EngineChoice = "auto",
    seconds: float = 3.0,
    threads: int | None = None,
    per_op: bool = False,
    imports: str | Iterable[str] = (),
    trust_pickle: bool = False,
) -> Benchmark:
    """Time programs as `load` runs them, on the first one's example or on the first call of `inputs`."""
    chosen = engine_choice(engine)
    if not paths:
        raise UnusableInput("bench takes at least one program.")
    import_modules(imports)
    maker = InputMaker(read(Path(paths[0]), trust_pickle=trust_pickle))
    flat = maker.typical(inputs)
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads or usual_threads)
    try:
        loaded = [_Loaded(path, maker.calling, flat, chosen, trust_pickle) for path in paths]
        samples = interleave([each.call for each in loaded], seconds)
        timings = [each.timing(times, per_op=per_op) for each, times in zip(loaded, samples, strict=True)]
        return Benchmark(torch.get_num_threads(), timings)
    finally:
        torch.set_num_threads(usual_threads)


class _Loaded:
    """A program that has been called once on these inputs."""

    def __init__(
        self, path: StrPath, calling: CallingConvention, flat: list[Any], engine: EngineChoice, trust_pickle: bool
    ) -> None:
        start = time.perf_counter()
        program = require_data(read(Path(path), trust_pickle=trust_pickle))
        self._module = LoadedProgram(on_own_device(program), engine=engine)
        self._load_seconds = time.perf_counter() - start
        self._path, self._device = path, program.device
        try:
            self._args, self._kwargs = calling.unflatten_inputs(inputs_on_own_device(program, flat))
            self.call = finishing(partial(self._module, *self._args, **self._kwargs), program.device)
            self.call()
        except (ValueError, RuntimeError, IndexError) as error:
            raise UnusableInput(f"{path} fails on these inputs: {first_line(error)}") from error

    def timing(self, samples: list[float], *, per_op: bool) -> Timing:
        executable = self._module._executable
        inputs = executable.calling.flatten(self._args, self._kwargs)
        steps = profile(executable, inputs, self._device) if per_op else []
        by_op: dict[str, float] = defaultdict(float)
        for step in steps:
            by_op[step.op] += step.milliseconds
        slowest_first = dict(sorted(by_op.items(), key=lambda item: -item[1]))
        low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
        median = statistics.median(samples)
        return Timing(str(self._path), median, low, high, len(samples), self._load_seconds, slowest_first, steps)
