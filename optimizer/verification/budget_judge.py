"""Holds a program of lower precision to a budget of relative L2 error."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.cases import Case
from frostfold.graph.nodes import aten, is_tensor, operand, packet, rank, shape
from frostfold.graph.program import Program
from frostfold.report.records import Verification
from frostfold.verification.compare import relative_error
from frostfold.verification.judge import Call
from frostfold.verification.observations import Mismatch, Observation, Role, Slot, numbers_in, require_same_kind

_AFTER_LOGITS = ops.RESHAPES | ops.CASTS | ops.named("softmax log_softmax _softmax _log_softmax alias contiguous")


class BudgetJudge:
    """The budget binds on the user's inputs, or without those on the ordinary made-up ones.

    On the other calls, the results need only be of the right kind, with their NaNs and infinities in the right places.
    """

    def __init__(self, original: Program, budget: float, *, has_given_inputs: bool) -> None:
        self._budget, self._has_given_inputs = budget, has_given_inputs
        self._logits = _logits(original)
        self._judged: list[str] = []
        self._error, self._worst = 0.0, ""
        self._agreements: list[Tensor] = []

    def _binds_on(self, case: Case) -> bool:
        return case.is_given if self._has_given_inputs else not case.is_extreme

    def compare(self, calls: Sequence[Call], expected: Observation, observed: Sequence[Observation]) -> None:
        case = calls[-1].case
        if self._binds_on(case):
            self._judged.append(case.label)
        for slot, value in expected.items():
            others = [actual[slot] for actual in observed if slot in actual]
            for other in others:
                require_same_kind(slot, value, other, case.label)
                self._measure(slot, numbers_in(value), numbers_in(other), case)
            if slot in self._logits and value.numel() and self._binds_on(case):
                same_choice = [value.argmax(-1).cpu() == other.argmax(-1).cpu() for other in others]
                self._agreements.append(torch.stack(same_choice).all(dim=0).flatten())

    def _measure(self, slot: Slot, expected: Tensor, actual: Tensor, case: Case) -> None:
        error = relative_error(expected, actual)
        if error == math.inf:
            self._error = error
            raise Mismatch(f"{slot} has other NaNs, infinities or zeros on {case.label}")
        if error > self._error and self._binds_on(case):
            self._error, self._worst = error, f"{slot} on {case.label}"

    def conclude(self, outline: Verification) -> Verification:
        failure = outline.failure
        if failure is None and self._error > self._budget:
            failure = f"{self._worst} is off by {self._error:.3g}, and --max-error is {self._budget:g}"
        return replace(
            outline,
            passed=failure is None,
            failure=failure,
            cases=self._judged,
            error=self._error,
            tolerance=self._budget,
            is_budget=True,
            top1_agreement=float(torch.cat(self._agreements).float().mean()) if self._agreements else None,
        )


def _logits(program: Program) -> set[Slot]:
    """The outputs that come straight from a linear layer, or from its softmax."""

    def is_logits(node: Node) -> bool:
        while packet(node) in _AFTER_LOGITS:
            node = operand(node)
        return packet(node) in (aten.linear, aten.addmm)

    return {
        Slot(Role.OUTPUT, index)
        for index, node in enumerate(program.user_outputs())
        if is_tensor(node) and rank(node) and shape(node)[-1] != 1 and is_logits(node)
    }
