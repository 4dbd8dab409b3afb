"""frostfold: the optimizer for `torch.export` programs.

Torch is imported on first use, so that `frostfold --help` and plain `inspect` do without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from frostfold.api.inspect import inspect
from frostfold.common.errors import FrostfoldError, InputRejected, UnusableInput, VerificationFailed
from frostfold.common.option_sets import (
    CheckOptions,
    FreezeOptions,
    ObserveOptions,
    OptimizeOptions,
    PreviewOptions,
    ReadOptions,
    SplitOptions,
    WhyOptions,
)
from frostfold.common.options import Flag, flags_of
from frostfold.common.sizes import format_size
from frostfold.common.version import VERSION as __version__
from frostfold.files.models import matching_programs, path_for, programs
from frostfold.report import digest, recipes, speed
from frostfold.report.files import write_report
from frostfold.report.records import (
    Benchmark,
    Change,
    Check,
    Difference,
    Explanation,
    Exported,
    Failure,
    Finding,
    FoldedValue,
    Inspection,
    Line,
    Link,
    Report,
    Several,
    Speed,
    StepTiming,
    Summary,
    Timing,
    Verification,
    to_json,
)

if TYPE_CHECKING:
    from frostfold import hf as hf
    from frostfold.api.bench import bench
    from frostfold.api.calibrate import Observed, calibrate, convert, observe
    from frostfold.api.check import check
    from frostfold.api.diff import diff
    from frostfold.api.export import export_function
    from frostfold.api.freeze import FrozenModule, freeze
    from frostfold.api.fuse import fuse
    from frostfold.api.load import load, load_all
    from frostfold.api.optimize import optimize
    from frostfold.api.preview import preview
    from frostfold.api.result import Result
    from frostfold.api.split import Halves, split
    from frostfold.api.verify import verify
    from frostfold.api.why import why

#: Any other name that is imported on first use lives in the file of its own name.
_HOMES = {
    "Observed": "calibrate",
    "convert": "calibrate",
    "observe": "calibrate",
    "export_function": "export",
    "FrozenModule": "freeze",
    "load_all": "load",
    "Result": "result",
    "Halves": "split",
}

__all__ = [
    "Benchmark",
    "Change",
    "Check",
    "CheckOptions",
    "Difference",
    "Explanation",
    "Exported",
    "Failure",
    "Finding",
    "Flag",
    "FoldedValue",
    "FreezeOptions",
    "FrostfoldError",
    "FrozenModule",
    "Halves",
    "InputRejected",
    "Inspection",
    "Line",
    "Link",
    "ObserveOptions",
    "Observed",
    "OptimizeOptions",
    "PreviewOptions",
    "ReadOptions",
    "Report",
    "Result",
    "Several",
    "Speed",
    "SplitOptions",
    "StepTiming",
    "Summary",
    "Timing",
    "UnusableInput",
    "Verification",
    "VerificationFailed",
    "WhyOptions",
    "__version__",
    "bench",
    "calibrate",
    "check",
    "convert",
    "diff",
    "digest",
    "export_function",
    "flags_of",
    "format_size",
    "freeze",
    "fuse",
    "inspect",
    "load",
    "load_all",
    "matching_programs",
    "observe",
    "optimize",
    "path_for",
    "preview",
    "programs",
    "recipes",
    "speed",
    "split",
    "to_json",
    "verify",
    "why",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "hf":  # not in __all__, since it needs transformers
        return import_module("frostfold.hf")
    if name not in __all__:
        raise AttributeError(f"module 'frostfold' has no attribute '{name}'")
    return getattr(import_module(f"frostfold.api.{_HOMES.get(name, name)}"), name)
