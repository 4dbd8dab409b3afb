"""frostfold: the optimizer for `torch.export` programs.

Torch is imported on first use, so that `frostfold --help` and plain `inspect` do without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from frostfold.errors import FrostfoldError, InputRejected, UnusableInput, VerificationFailed
from frostfold.report import digest, recipes
from frostfold.report.files import write_report
from frostfold.report.records import (
    Benchmark,
    Change,
    Check,
    Difference,
    Explanation,
    Failure,
    Finding,
    FoldedValue,
    Inspection,
    Line,
    Link,
    Report,
    Summary,
    Verification,
    to_json,
)
from frostfold.report.summary import summarize_file as inspect
from frostfold.sizes import format_size
from frostfold.version import VERSION as __version__

if TYPE_CHECKING:
    from frostfold.api import Result, optimize, preview, verify
    from frostfold.explain import why
    from frostfold.freezing import FrozenModule, freeze
    from frostfold.fusion.api import fuse
    from frostfold.gates import check
    from frostfold.halves import Halves, split
    from frostfold.precision.steps import Observed, calibrate, convert, observe
    from frostfold.report.difference import diff
    from frostfold.runtime.module import load
    from frostfold.timing import bench

_HOMES = dict.fromkeys(("Result", "optimize", "preview", "verify"), "api") | {
    **dict.fromkeys(("Observed", "observe", "calibrate", "convert"), "precision.steps"),
    "load": "runtime.module",
    "bench": "timing",
    "check": "gates",
    "diff": "report.difference",
    "why": "explain",
    "split": "halves",
    "Halves": "halves",
    "freeze": "freezing",
    "FrozenModule": "freezing",
    "fuse": "fusion.api",
}

__all__ = [
    "Benchmark",
    "Change",
    "Check",
    "Difference",
    "Explanation",
    "Failure",
    "Finding",
    "FoldedValue",
    "FrostfoldError",
    "FrozenModule",
    "Halves",
    "InputRejected",
    "Inspection",
    "Line",
    "Link",
    "Observed",
    "Report",
    "Result",
    "Summary",
    "UnusableInput",
    "Verification",
    "VerificationFailed",
    "__version__",
    "bench",
    "calibrate",
    "check",
    "convert",
    "diff",
    "digest",
    "format_size",
    "freeze",
    "fuse",
    "inspect",
    "load",
    "observe",
    "optimize",
    "preview",
    "recipes",
    "split",
    "to_json",
    "verify",
    "why",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'frostfold' has no attribute '{name}'")
    return getattr(import_module(f"frostfold.{_HOMES[name]}"), name)
