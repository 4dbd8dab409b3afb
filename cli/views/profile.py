"""Where the time of one program goes."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from frostfold import StepTiming, Timing
from frostfold_cli.terminal import indented, left_out, plain, table, tail

_MODULE_WIDTH, _OP_WIDTH = 28, 22
_MOST_OPS = 12


def breakdown(timing: Timing, everything: bool) -> Group:
    native = [step for step in timing.steps if step.limit]
    others = [step for step in timing.steps if not step.limit]
    total = sum(step.milliseconds for step in timing.steps) or 1.0
    tables: list[Table | Group] = []
    if native:
        tables.append(_each_kernel(native) if everything else _kernels(native, total))
    if others:
        tables.append(_others(others, total, bool(native), everything))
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
        grid.add_row(group[0].kernel, _op(group), *_time_cells(group, total), _limit_cell(group))
    return grid


def _each_kernel(steps: Sequence[StepTiming]) -> Table:
    grid = table("Kernel", "In", ">ms", "Machine's limit")
    for step in steps:
        place = plain(tail(step.module or step.node, _MODULE_WIDTH))
        grid.add_row(step.kernel, place, f"{step.milliseconds:.3f}", _limit_cell([step]))
    return grid


def _others(steps: Sequence[StepTiming], total: float, beside_kernels: bool, everything: bool) -> Group:
    """The ops that torch or another provider runs."""
    groups = _alike(steps)
    shown = groups if everything else groups[:_MOST_OPS]
    reasons = [group[0].reason or "" if group[0].kernel == "torch" else f"{group[0].kernel} runs it" for group in shown]
    title = "Not on the engine" if beside_kernels else "Op"
    grid = table(title, ">Calls", ">ms", ">Time", "Why" if any(reasons) else "")
    for group, why in zip(shown, reasons, strict=True):
        grid.add_row(_op(group), *_time_cells(group, total), plain(why))
    return Group(grid, *left_out(len(groups) - len(shown), "op"))


def _op(group: Sequence[StepTiming]) -> Text:
    name = plain(group[0].op)
    name.truncate(_OP_WIDTH, overflow="ellipsis")
    return name
