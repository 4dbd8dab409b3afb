"""frostfold: the optimizer for `torch.export` programs.

Torch is imported on first use, so that `frostfold --help` and plain `inspect` do without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from frostfold.errors import FrostfoldError, InputRejected, UnusableInput, VerificationFailed
from frostfold.report.records import Benchmark, Failure, Report, Summary, Verification, to_json
from frostfold.report.summary import summarize_file as inspect
from frostfold.sizes import format_size
from frostfold.version import VERSION as __version__

if TYPE_CHECKING:
    from frostfold.api import Result, optimize, preview, verify
    from frostfold.runtime.module import load
    from frostfold.timing import bench

_HOMES = dict.fromkeys(("Result", "optimize", "preview", "verify"), "api") | {
    "load": "runtime.module",
    "bench": "timing",
}

__all__ = [
    "Benchmark",
    "Failure",
    "FrostfoldError",
    "InputRejected",
    "Report",
    "Result",
    "Summary",
    "UnusableInput",
    "Verification",
    "VerificationFailed",
    "__version__",
    "bench",
    "format_size",
    "inspect",
    "load",
    "optimize",
    "preview",
    "to_json",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'frostfold' has no attribute '{name}'")
    return getattr(import_module(f"frostfold.{_HOMES[name]}"), name)
