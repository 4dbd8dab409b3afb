"""Times kernels on this machine, within a bound, and remembers the results."""

import hashlib
import json
import math
import platform
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from frostfold.common.cache import cache_folder, store

#: Microseconds for one call of each kernel.
Timings = dict[str, float]
#: For each kernel, the calls to time. There are several if it cycles through copies of its weight.
Contestants = Mapping[str, list[Callable[[], Any]]]

_SECONDS_IN_ALL, _SECONDS_EACH = 60.0, 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
# A kernel that is this many times slower than the best leaves the race.
_HOPELESS = 2.5
_CACHE_FORMAT = 2


def this_processor() -> str:
    """All that decides which CPU kernel is fastest."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = sorted({line for line in lines if line.startswith(("model", "CPU part"))})
    return repr((models, platform.processor(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))


def race(contestants: Contestants) -> Timings:
    """Interleaved, so that a noisy moment touches all alike. Noise only adds, so the best round counts."""
    best = dict.fromkeys(contestants, math.inf)
    running, deadline = dict(contestants), math.inf
    for round_ in range(_MOST_ROUNDS):
        for name, copies in running.items():
            start = time.perf_counter()
            for kernel in copies:
                kernel()
            best[name] = min(best[name], (time.perf_counter() - start) / len(copies))
        if round_ == 0:  # the first round includes compiling the kernels, so it neither counts nor eliminates
            deadline = time.perf_counter() + _SECONDS_EACH
        else:
            running = {name: copies for name, copies in running.items() if best[name] < _HOPELESS * min(best.values())}
        if round_ + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: round(seconds * 1e6, 1) for name, seconds in best.items()}


class Tuner:
    """Measures each problem once, for as long as its time lasts. Timings are cached by `machine` and torch version."""

    def __init__(self, progress: Callable[[str], None], machine: str) -> None:
        self._progress = progress
        digest = hashlib.sha256(repr((_CACHE_FORMAT, machine)).encode()).hexdigest()[:16]
        self._path = cache_folder() / f"kernels-{torch.__version__}-{digest}.json"
        self._known = _read_cache(self._path)
        self._seconds_spent = 0.0

    def measure(self, key: str, set_up: Callable[[], Contestants]) -> Timings | None:
        """None once the time for measuring is used up."""
        if key not in self._known and self._seconds_spent < _SECONDS_IN_ALL:
            if not self._seconds_spent:
                self._progress("Timing kernels")
            start = time.perf_counter()
            with torch.no_grad():
                self._known[key] = race(set_up())
            self._seconds_spent += time.perf_counter() - start
        return self._known.get(key)

    def save(self) -> None:
        if self._seconds_spent:
            store(self._path, json.dumps({"checksum": _checksum(self._known), "timings": self._known}).encode())


def _read_cache(path: Path) -> dict[str, Timings]:
    """Empty unless the file is just as `Tuner.save` wrote it."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        stored = json.loads(path.read_bytes())
        timings: dict[str, Timings] = stored["timings"]
        if stored["checksum"] == _checksum(timings):
            return timings
    return {}


def _checksum(timings: dict[str, Timings]) -> int:
    return zlib.crc32(json.dumps(timings).encode())
