"""Runs a command as users do, in a process of its own, and measures it. Needs Linux."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FROSTFOLD = str(Path(sys.executable).with_name("frostfold"))


@dataclass(frozen=True)
class Usage:
    seconds: float
    #: The most memory that no file backs, in bytes. Mapped weights do not count: the system can drop those.
    anonymous: int


def run(*command: str | Path) -> Usage:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text()))))
            time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - start, peak)
