"""The last step of `optimize`: times the original in stock torch beside the result, there and through `load`."""

import os
import statistics
import warnings
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from frostfold.api.bench import race
from frostfold.api.contestants import as_loaded, in_stock_torch
from frostfold.api.result import Result
from frostfold.common.errors import first_line
from frostfold.common.options import Options
from frostfold.common.sizes import GIB
from frostfold.graph.devices import processor_name
from frostfold.graph.nodes import module_path
from frostfold.graph.program import Program
from frostfold.graph.random_state import seeded
from frostfold.graph.sample_inputs import InputMaker
from frostfold.report.next_step import next_step
from frostfold.report.records import Report, Speed
from frostfold.runtime.provider import Work
from frostfold.serialization.sources import Source, open_source

#: Set to 0, it makes `--no-bench` the default.
_VARIABLE = "FROSTFOLD_BENCH"
_SECONDS = 2.0
_MOST_WEIGHT_BYTES = GIB
# Loading, timing and profiling take about ten calls.
_LONGEST_CALL_SECONDS = 3.0
_MOST_PROFILED_CALLS, _PROFILING_SECONDS = 9, 0.3


class _TooSlow(Exception):
    pass


def timed(result: Result, source: Source, options: Options) -> Result:
    """The result is verified and written by now, so a failure to time it is only noted in its report."""
    return replace(result, report=_with_speed(result, source, options))


def _with_speed(result: Result, source: Source, options: Options) -> Report:
    report = result.report
    is_default = options.verify and os.environ.get(_VARIABLE) != "0"
    if not (is_default if options.bench is None else options.bench):
        return report
    if not options.bench and report.before.weight_bytes > _MOST_WEIGHT_BYTES:
        return replace(report, not_timed="the weights are over 1 GiB. Pass --bench to time it anyway")
    options.progress("Timing")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            original = open_source(source, replace(options, progress=Options().progress))
            speed = _speed(report, original, result._opened(), options)
    except _TooSlow as slow:
        return replace(report, not_timed=f"{slow}. Pass --bench to time it anyway")
    except Exception as error:
        return replace(report, not_timed=first_line(error).removesuffix("."))
    # `load` warns in this way if the engine gives the program up, which explains the timing.
    refusals = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return replace(report, speed=speed, warnings=[*report.warnings, *refusals])


def _speed(report: Report, original: Program, result: Program, options: Options) -> Speed:
    # The result may have pinned sizes, and may have been made for a GPU.
    inputs = InputMaker(result).typical(options.inputs)
    original, result = replace(original, device=result.device), replace(result, shared_state=original.shared_state)
    with seeded(torch.device(result.device), 0):
        before = in_stock_torch(original, inputs)
        first_call = before.seconds_of_a_call()
        if not options.bench and first_call > _LONGEST_CALL_SECONDS:
            raise _TooSlow(f"one call takes {first_call:.0f} s")
        stock, loaded = in_stock_torch(result, inputs), as_loaded(result, inputs)
        one_round = first_call + stock.seconds_of_a_call() + loaded.seconds_of_a_call()
        samples, was_busy = race([before, stock, loaded], _SECONDS / 3, one_round)
        original_ms, stock_ms, loaded_ms = map(statistics.median, samples)
        calls = int(min(max(_PROFILING_SECONDS * 1e3 / (original_ms + loaded_ms), 1), _MOST_PROFILED_CALLS))
        old_kernels, new_kernels = before.kernels(calls), loaded.kernels(calls)
    old, new = _by_module(old_kernels, original_ms), _by_module(new_kernels, loaded_ms)
    named = zip(result.user_inputs, inputs, strict=True)
    speed = Speed(
        speedup=original_ms / loaded_ms,
        stock_speedup=original_ms / stock_ms,
        original_ms=original_ms,
        stock_ms=stock_ms,
        loaded_ms=loaded_ms,
        processor=processor_name(result.device),
        threads=torch.get_num_threads() if result.device == "cpu" else None,
        inputs={node.name: list(value.shape) for node, value in named if isinstance(value, Tensor)},
        modules={module: [old.get(module, 0.0), new.get(module, 0.0)] for module in old | new},
        torch_share=_seconds([work for work in new_kernels if work.kernel == "torch"]) / (_seconds(new_kernels) or 1),
        was_busy=was_busy,
    )
    return replace(speed, next_step=next_step(report, speed))


def _seconds(kernels: list[Work]) -> float:
    return sum(work.seconds for work in kernels)


def _by_module(kernels: list[Work], milliseconds: float) -> dict[str, float]:
    """Timing each kernel slows a call down, so the times are scaled to add up to those of a plain call."""
    scale = milliseconds / (_seconds(kernels) or 1)
    times: dict[str, float] = defaultdict(float)
    for work in kernels:
        times[module_path(work.node)] += work.seconds * scale
    return times
