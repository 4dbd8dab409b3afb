"""Chooses the providers for a program, and tries the engine out before it is trusted."""

import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import torch

from frostfold.analysis.effects import volatile_values
from frostfold.common.errors import FrostfoldError, first_line
from frostfold.common.options import require_choice
from frostfold.graph.pool import Pool
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_tensors, clone_together
from frostfold.runtime.amx import Amx
from frostfold.runtime.cuda_graph import CudaGraphs
from frostfold.runtime.executable import Adopt, Executable
from frostfold.runtime.groups import Groups
from frostfold.runtime.openmp import torchs_openmp
from frostfold.runtime.precomputed import Precomputed
from frostfold.runtime.provider import Provider, registered_providers

if TYPE_CHECKING:
    from frostfold.runtime.engine.provider import Engine

EngineChoice = Literal["auto", "torch"]


def engine_choice(given: str) -> EngineChoice:
    require_choice("--engine", str(given).lower(), ("auto", "torch"))
    return "auto" if given.lower() == "auto" else "torch"


def start(
    program: Program,
    engine: EngineChoice,
    *,
    adopt: Adopt = dict,
    pool: Pool | None = None,
) -> Executable:
    """Leaves `program` as it is, and returns an executable of a copy whose placeholders have the same names."""
    with suppress(OSError, AttributeError):
        torchs_openmp()  # copying weights starts its threads, which a later fork must not inherit
    is_free = engine == "auto" and not program.provenance.is_exact

    def providers() -> list[Provider]:
        return [Groups(), *registered_providers(), Precomputed(), CudaGraphs(), Amx()] if is_free else [Groups()]

    if is_free and program.device == "cpu" and (native := _engine(pool)):
        copy = program.copy()
        executable = Executable(copy, [*providers(), native], adopt)
        failure = _failure_of(native, executable, copy)
        if failure is None:
            return executable
        warnings.warn(f"This program runs on torch's own ops, since {failure}.", RuntimeWarning, stacklevel=4)
    return Executable(program.copy(), providers(), adopt)


def _engine(pool: Pool | None) -> "Engine | None":
    """None without llvmlite, without memory that may be executed, or with a torch whose threads we cannot use."""
    try:
        from frostfold.runtime.engine.provider import Engine

        return Engine(pool)
    except (ImportError, OSError, AttributeError, RuntimeError):
        return None


def _failure_of(engine: "Engine", executable: Executable, program: Program) -> str | None:
    """Runs the example both ways, unless this file has passed that on this machine before."""
    from frostfold.runtime.engine import self_check
    from frostfold.runtime.engine.native.compiler import cache_key, recall, remember

    regions = [region for region, provider in executable.regions.items() if provider is engine]
    key = cache_key(engine.machine, f"{program.fingerprint} {[len(region.nodes) for region in regions]}")
    is_file = program.fingerprint is not None
    if not regions or (is_file and recall(key) is not None):
        return None
    state = {node: executable.values[node] for node in volatile_values(program).intersection(program.tensors)}

    def compare(flat: list[Any]) -> None:
        compared = {region: self_check.compared(executable.values[region], program.tensors) for region in regions}
        function = executable.bound_to({**compared, **clone_together(state), **program.other_values()})
        with torch.random.fork_rng(devices=[]):
            executable.run(function, clone_tensors(flat))

    try:
        calls = self_check.example_calls(program)
        compare(next(calls))
        for resized in calls:
            with suppress(RuntimeError, IndexError):  # torch itself fails at this size, as on a full table of positions
                compare(resized)
                break
    except self_check.Disagreement as disagreement:
        return f"the engine disagrees with torch on its example: {disagreement}. Please report this"
    except (FrostfoldError, RuntimeError, IndexError, ValueError) as error:
        return f"its example cannot be run to check the engine: {first_line(error)}"
    if is_file:
        remember(key, b"")
    return None
