"""Times kernels on this machine, within a bound, and remembers the results."""

import hashlib
import json
import math
import os
import platform
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import torch

#: Microseconds for one call of each kernel.
Timings = dict[str, float]

_SECONDS_IN_ALL, _SECONDS_EACH = 60.0, 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_CACHE_FORMAT = 1


def _cache_path(device: str) -> Path:
    cpuinfo = Path("/proc/cpuinfo")
    models = (
        {line for line in cpuinfo.read_text().splitlines() if line.startswith(("model", "CPU part"))}
        if cpuinfo.exists()
        else ()
    )
    machine = (sorted(models), platform.processor(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    digest = hashlib.sha256(
        repr((_CACHE_FORMAT, machine if device == "cpu" else torch.cuda.get_device_name(device))).encode()
    ).hexdigest()[:16]
    folder = Path(os.environ.get("FROSTFOLD_CACHE") or platformdirs.user_cache_dir("frostfold"))
    return folder / f"kernels-{torch.__version__}-{digest}.json"


def race(kernels_: Mapping[str, list[Callable[[], Any]]]) -> Timings:
    """Interleaved, so that a noisy moment touches all alike. Noise only adds, so the best round counts."""
    best = dict.fromkeys(kernels_, math.inf)
    running, deadline = dict(kernels_), math.inf
    for round_ in range(_MOST_ROUNDS):
        for name, copies in running.items():
            start = time.perf_counter()
            for kernel in copies:
                kernel()
            best[name] = min(best[name], (time.perf_counter() - start) / len(copies))
        if round_ == 0:  # it paid for compiling the kernels
            deadline = time.perf_counter() + _SECONDS_EACH
        else:
            running = {name: copies for name, copies in running.items() if best[name] < 2.5 * min(best.values())}
        if round_ + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: round(seconds * 1e6, 1) for name, seconds in best.items()}


class Tuner:
    def __init__(self, progress: Callable[[str], None], device: str = "cpu") -> None:
        self._progress = progress
        self._path = _cache_path(device)
        self._known: dict[str, Timings] = {}
        with suppress(OSError, ValueError):
            self._known = dict(json.loads(self._path.read_text()))
        self._spent = 0.0

    def measure(self, key: str, set_up: Callable[[], Mapping[str, list[Callable[[], Any]]]]) -> Timings | None:
        """`set_up` gives, for each kernel, the calls to time. None once the time for measuring is used up."""
        if key not in self._known and self._spent < _SECONDS_IN_ALL:
            if not self._spent:
                self._progress("Timing kernels")
            start = time.perf_counter()
            with torch.no_grad():
                self._known[key] = race(set_up())
            self._spent += time.perf_counter() - start
        return self._known.get(key)

    def save(self) -> None:
        """The cache only saves time, so a folder that cannot be written is no error."""
        if not self._spent:
            return
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as draft:
                json.dump(self._known, draft)
            Path(draft.name).replace(self._path)
