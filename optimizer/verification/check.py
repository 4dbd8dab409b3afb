"""Calls two programs side by side, many times, and compares all that a caller could observe."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frostfold.analysis.portability import obstacle_to_gpu
from frostfold.common.errors import InputRejected, first_line
from frostfold.common.given_inputs import Inputs
from frostfold.graph import marks, pytrees
from frostfold.graph.cases import Case
from frostfold.graph.devices import is_available, reduces_precision
from frostfold.graph.program import Program
from frostfold.graph.random_state import can_be_seeded
from frostfold.graph.sample_inputs import InputMaker
from frostfold.graph.tensors import share_storage
from frostfold.report.records import Verification
from frostfold.runtime.groups import kind_of_group
from frostfold.verification.budget_judge import BudgetJudge
from frostfold.verification.judge import Call, Judge
from frostfold.verification.low_precision import DecodedWeights
from frostfold.verification.observations import Mismatch, Observation, Role
from frostfold.verification.reduced_precision import require_no_more_sensitive
from frostfold.verification.rounding_judge import RoundingJudge
from frostfold.verification.runner import Runner

# A loop counts as endless after this many steps, or this many times the most that the original has needed so far.
_ENDLESS_STEPS, _ENDLESS_FACTOR = 1000, 10
# Noise is measured by repeating every call since the state was fresh, so their number is bounded.
_MOST_CALLS_IN_A_ROW = 16


def check(
    original: Program,
    candidate: Program,
    *,
    inputs: Inputs | None = None,
    exact: bool = False,
    budget: float | None = None,
    held_out: Collection[str] = (),
) -> Verification:
    """With a `budget`, that much relative L2 error is allowed. Without, only what rounding explains.

    `held_out` has the labels of the inputs that calibration did not see, if it saw others.
    """
    # A pinned program rightly refuses the sizes that the original admits.
    maker = InputMaker(candidate if candidate.provenance.is_pinned else original)
    cases = maker.cases(inputs)
    device = _common_device(original, candidate)
    judge: Judge
    if budget is None:
        candidate = _without_precision_marks(candidate)
        judge = RoundingJudge(original, candidate, device, exact=exact)
    else:
        judge = BudgetJudge(original, budget, has_given_inputs=inputs is not None, held_out=held_out)

    is_on_gpu = device != "cpu"
    comparison, failure = _Comparison(judge, Runner(original, "cpu") if is_on_gpu else None), None
    try:
        _require_same_interface(original, candidate)
        candidates, reference = _runners_of(candidate, device), Runner(original, device)
        comparison.run(reference, candidates, cases)
        if is_on_gpu and reduces_precision(torch.device(device)):
            require_no_more_sensitive(original, [reference, *candidates], comparison.first_calls, budget)
        _require_admitted(maker.largest(), candidates[0])
    except Mismatch as mismatch:
        failure = str(mismatch)
    outline = Verification(failure is None, comparison.could_run, comparison.labels, 0.0, 0.0, failure, device)
    example_only = failure is None and comparison.labels == [cases[0].label]
    return judge.conclude(replace(outline, skipped=comparison.skipped, example_only=example_only))


class _Comparison:
    """Makes the calls, in order, so that state carries over. Keeps track of which could be made."""

    def __init__(self, judge: Judge, scout: Runner | None) -> None:
        """A `scout` runs the original on the CPU first. On a GPU, one index out of range spoils every later call."""
        self._judge, self._scout = judge, scout
        #: Those that were made before the state was first reset.
        self.first_calls: list[Call] = []
        self.labels: list[str] = []
        self.skipped: dict[str, str] = {}
        self.could_run = True

    def run(self, original: Runner, candidates: Sequence[Runner], cases: Sequence[Case]) -> None:
        for candidate in candidates:
            candidate.watch(original.state)
        in_a_row: list[Call] = []
        most_steps = _ENDLESS_STEPS
        for seed, case in enumerate(cases):
            # The user's own inputs are trusted to end.
            expected = self._expected(original, Call(case, seed, most_steps if case.made_up else None))
            if expected is not None:
                self.labels.append(case.label)
                most_steps = max(most_steps, _ENDLESS_FACTOR * original.loop_steps)
                in_a_row.append(call := Call(case, seed, most_steps))
                self.first_calls = self.first_calls or in_a_row
                observed = [_observe(candidate, call) for candidate in candidates]
                self._judge.compare(in_a_row, expected, observed)
                _scribble(expected, observed)
            if expected is None or len(in_a_row) == _MOST_CALLS_IN_A_ROW:
                in_a_row = []
                for runner in filter(None, (original, *candidates, self._scout)):
                    runner.reset()
        if not self.labels:
            label, reason = next(iter(self.skipped.items()))
            raise self._cannot_run(label, reason)

    def _expected(self, original: Runner, call: Call) -> Observation | None:
        """None for a made-up input that the original fails on."""
        try:
            self._send_scout(call)
            return original(call)
        except Exception as error:
            if not call.case.made_up:
                raise self._cannot_run(call.case.label, first_line(error)) from error
            self.skipped[call.case.label] = first_line(error)
            return None

    def _send_scout(self, call: Call) -> None:
        if self._scout and call.case.made_up:
            self._scout(call)
        elif self._scout and self._scout.has_state:
            with suppress(Exception):  # the program may need a GPU
                self._scout(call)

    def _cannot_run(self, label: str, reason: str) -> Mismatch:
        self.could_run = False
        return Mismatch(f"the original itself fails on {label}: {reason}")


def verifying_device(home: str) -> str:
    """Where a program that lives on `home` is verified."""
    return home if can_be_seeded(torch.device(home)) and is_available(home) else "cpu"


def _common_device(original: Program, candidate: Program) -> str:
    """Both run on one, since each device has its own roundings and random numbers."""
    can_follow = original.device == candidate.device or obstacle_to_gpu(original) is None
    return verifying_device(candidate.device) if can_follow else "cpu"


def _without_precision_marks(program: Program) -> Program:
    """So that layers which an earlier run lowered compute just what the file states, even as loaded."""
    if not any(map(marks.LOW_PRECISION.is_on, program.graph.nodes)):
        return program
    copy = program.copy()
    for node in copy.graph.nodes:
        marks.LOW_PRECISION.remove(node)
    return copy


def _runners_of(candidate: Program, device: str) -> list[Runner]:
    """As stock torch runs it, and also as `frostfold.load` does if that may choose other kernels."""
    has_marks = any(map(marks.LOW_PRECISION.is_on, candidate.graph.nodes))
    decoded = DecodedWeights() if has_marks and device == "cpu" else None
    runners = [Runner(candidate, device, decoded=decoded)]
    if has_marks or any(map(kind_of_group, candidate.graph.nodes)) or candidate.provenance.target != "portable":
        try:
            runners.append(Runner(candidate, device, as_loaded=True, decoded=decoded))
        except Exception as error:
            raise Mismatch(f"the second program fails to load: {first_line(error)}") from error
    return runners


def _observe(candidate: Runner, call: Call) -> Observation:
    try:
        return candidate(call)
    except Exception as error:
        raise Mismatch(f"the second program fails on {call.case.label}: {first_line(error)}") from error


def _require_same_interface(original: Program, candidate: Program) -> None:
    first, second = original.interface, candidate.interface
    for kind, one, other in (("inputs", first.in_spec, second.in_spec), ("outputs", first.out_spec, second.out_spec)):
        differ_as_text = isinstance(one, str) and isinstance(other, str) and one != other
        if differ_as_text or pytrees.decode(one, builtin_only=True) != pytrees.decode(other, builtin_only=True):
            raise Mismatch(f"the programs' {kind} are not nested or named alike")


def _require_admitted(inputs: Iterable[list[Any]], candidate: Runner) -> None:
    try:
        for flat in inputs:
            candidate.calling.check(flat)
    except InputRejected as error:
        raise Mismatch(f"the second program admits fewer sizes: {first_line(error)}") from error


def _scribble(expected: Observation, observed: list[Observation]) -> None:
    """Edit the outputs, as a caller may. If the second program handed out a weight, the next call shows it."""
    state = [value for slot, value in expected.items() if slot.role is Role.STATE]
    for slot, value in expected.items():
        if slot.role is not Role.OUTPUT or not isinstance(value, Tensor):
            continue
        if any(share_storage(value, tensor) for tensor in state):
            continue
        for observation in (expected, *observed):
            with suppress(RuntimeError):  # an expanded tensor cannot be written
                observation[slot].add_(torch.ones_like(observation[slot]))
