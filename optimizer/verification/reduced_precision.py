"""A last look on a GPU, where users run convs in TF32 unless they say otherwise.

TF32 is too coarse to tell a fault from rounding, so programs are compared without it. What is left to show is that
the second program still runs with it, and suffers no more from it than the first.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from frostfold.common.errors import first_line
from frostfold.graph.program import Program
from frostfold.verification.compare import relative_error
from frostfold.verification.decisions import slots_that_can_jump
from frostfold.verification.judge import Call
from frostfold.verification.observations import Mismatch, Role, Slot, numbers_in
from frostfold.verification.runner import Runner

_CALLS = 3
# TF32 may move an output this many times as far as it moves the original's.
_MARGIN = 4.0
# Or by this relative L2 error, since cuDNN chooses TF32 for some shapes and layouts only.
_PLAINLY_TF32 = 1e-2


def require_no_more_sensitive(
    program: Program, runners: Sequence[Runner], calls: Sequence[Call], budget: float | None
) -> None:
    """The first runner is that of the original `program`. All have made these `calls` in a row, from fresh state."""
    calls = calls[:_CALLS]
    floor = max(_PLAINLY_TF32, budget or 0.0)
    can_jump = slots_that_can_jump(program)
    try:
        usual, *others = (_moves(runner, calls) for runner in runners)
    except RuntimeError as error:
        raise Mismatch(f"a program fails with TF32: {first_line(error)}") from error
    for moves in others:
        for (label, slot), move in moves.items():
            if slot not in can_jump and move > max(_MARGIN * usual[label, slot], floor):
                raise Mismatch(f"TF32 moves {slot} by {move:.1e} on {label}, and the original's by less")


def _moves(runner: Runner, calls: Sequence[Call]) -> dict[tuple[str, Slot], float]:
    """How far the caller's precision moves each output of each ordinary call."""
    full = _outputs(runner, calls)
    reduced = _outputs(runner, [replace(call, in_full_precision=False) for call in calls])
    return {key: relative_error(full[key], reduced[key]) for key in full}


def _outputs(runner: Runner, calls: Sequence[Call]) -> dict[tuple[str, Slot], Tensor]:
    runner.reset()
    return {
        (call.case.label, slot): numbers_in(value).clone()
        for call in calls
        for slot, value in runner(call).items()
        if slot.role is Role.OUTPUT and not call.case.is_extreme
    }
