"""Where the time of a call goes: to each native kernel, and to each op that is left to torch."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.devices import finishing
from frostfold.graph.nodes import is_getitem, module_path, op_name
from frostfold.report.records import StepTiming
from frostfold.runtime.codegen import callee_of, compile_steps
from frostfold.runtime.executable import Executable
from frostfold.runtime.provider import Profiled, Region, Work


def measure(
    executable: Executable, inputs: Sequence[Any], device: str, count: int, rewind: Callable[[], None]
) -> list[Work]:
    """In the order of running, each with the median of `count` calls. `rewind` runs before each call."""
    calls: list[list[Work]] = []

    def timed(node: Node, label: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = finishing(partial(function, *args, **kwargs), device)()
        calls[-1].append(Work(node, label, time.perf_counter() - start))
        return result

    def timed_region(region: Region, *operands: Any) -> Any:
        compiled = executable.values[region]
        if isinstance(compiled, Profiled) and (measured := compiled.profile(operands)):
            calls[-1] += measured.kernels
            return measured.results
        label = "torch" if isinstance(compiled, Profiled) else type(executable.regions[region]).__name__
        return timed(region.nodes[-1], label, compiled, *operands)

    ops = [step for step in executable.steps if isinstance(step, Node) and step.op == "call_function"]
    callees = {node: partial(timed, node, "torch", callee_of(node)) for node in ops if not is_getitem(node)}
    regions = {region: partial(timed_region, region) for region in executable.regions}
    function = compile_steps(executable.steps, executable.inputs, executable.outputs, callees)
    bound = function({**executable.values, **regions})
    for _ in range(count):
        rewind()
        calls.append([])
        executable.run(bound, inputs)
    return _medians(calls)


def profile(executable: Executable, works: list[Work]) -> list[StepTiming]:
    """Adds each kernel's share of the machine's limit, and the reason for each op that was left to torch."""
    reasons = {node: why for each in executable.providers for node, why in getattr(each, "reasons", {}).items()}
    weight_bytes = sum(work.weight_bytes for work in works)
    return [_as_record(work, weight_bytes, reasons.get(work.node)) for work in works]


def _medians(calls: list[list[Work]]) -> list[Work]:
    seconds: dict[tuple[int, Node], list[float]] = defaultdict(list)
    for call in calls:
        for position, work in enumerate(call):
            seconds[position, work.node].append(work.seconds)
    return [replace(work, seconds=statistics.median(seconds[at, work.node])) for at, work in enumerate(calls[-1])]


def _as_record(work: Work, all_weight_bytes: int, reason: str | None) -> StepTiming:
    op = op_name(work.node.target).removeprefix("aten.") or getattr(work.node.target, "__name__", "")
    record = StepTiming(work.node.name, module_path(work.node), op, work.kernel, work.seconds * 1e3, reason=reason)
    if not work.other_bytes:
        return record
    from frostfold.runtime.engine import limits  # only where the engine runs

    threads = torch.get_num_threads()
    # Weights come from wherever all of them fit, and activations from wherever this kernel's own do.
    reading = work.other_bytes / limits.bandwidth(work.other_bytes, threads)
    if work.weight_bytes:
        reading += work.weight_bytes / limits.bandwidth(all_weight_bytes, threads)
    least = {"arithmetic": work.flops / limits.peak_flops(threads), "memory": reading}
    limit = max(least, key=least.__getitem__)
    return replace(record, limit=limit, share=least[limit] / max(work.seconds, 1e-9))
