"""Where the time of one program goes."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table

from frostfold import StepTiming, Timing
from frostfold_cli.terminal import indented, plain, table, tail

_MODULE_WIDTH = 28


def breakdown(timing: Timing, everything: bool) -> Group:
    native = [step for step in timing.steps if step.limit]
    others = [step for step in timing.steps if not step.limit]
    total = sum(step.milliseconds for step in timing.steps) or 1.0
    tables = []
    if native:
        tables.append(_each_kernel(native) if everything else _kernels(native, total))
    if others:
        tables.append(_left_to_torch(others, total))
    return Group(plain(timing.name, "bold"), *map(indented, tables))


def _milliseconds(steps: Sequence[StepTiming]) -> float:
    return sum(step.milliseconds for step in steps)


def _alike(steps: Sequence[StepTiming]) -> list[list[StepTiming]]:
    """In groups, with the slowest group first."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.kernel, step.op, step.limit, step.reason].append(step)
    return sorted(groups.values(), key=_milliseconds, reverse=True)


def _time_cells(group: Sequence[StepTiming], total: float) -> list[str]:
    return [str(len(group)), f"{_milliseconds(group):.3f}", f"{_milliseconds(group) / total:.0%}"]


def _limit_cell(group: Sequence[StepTiming]) -> str:
    at_the_limit = sum(step.milliseconds * (step.share or 0) for step in group)
    return f"{at_the_limit / max(_milliseconds(group), 1e-9):4.0%} of {group[0].limit}"


def _kernels(steps: Sequence[StepTiming], total: float) -> Table:
    grid = table("Kernel", "For", ">Calls", ">ms", ">Time", "Machine's limit")
    for group in _alike(steps):
        grid.add_row(group[0].kernel, plain(group[0].op), *_time_cells(group, total), _limit_cell(group))
    return grid


def _each_kernel(steps: Sequence[StepTiming]) -> Table:
    grid = table("Kernel", "In", ">ms", "Machine's limit")
    for step in steps:
        place = plain(tail(step.module or step.node, _MODULE_WIDTH))
        grid.add_row(step.kernel, place, f"{step.milliseconds:.3f}", _limit_cell([step]))
    return grid


def _left_to_torch(steps: Sequence[StepTiming], total: float) -> Table:
    grid = table("Left to torch", ">Calls", ">ms", ">Time", "Why")
    for group in _alike(steps):
        first = group[0]
        why = first.reason or "" if first.kernel == "torch" else f"{first.kernel} runs it"
        grid.add_row(plain(first.op), *_time_cells(group, total), plain(why))
    return grid
