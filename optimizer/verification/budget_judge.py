"""Holds a program of lower precision to a budget of relative L2 error."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from frostfold.analysis.effects import volatile_values
from frostfold.graph.cases import Case
from frostfold.graph.nodes import dtype, is_tensor, rank
from frostfold.graph.program import Program
from frostfold.report.records import Verification
from frostfold.verification.compare import Deviation, deviation, relative_errors
from frostfold.verification.judge import Call
from frostfold.verification.margin import error_bound
from frostfold.verification.observations import Mismatch, Observation, Slot, numbers_in, require_same_kind
from frostfold.verification.quality import Quality

# Batch, head, token and channel.
_RANK_OF_A_CACHE = 4


class BudgetJudge:
    """The budget binds on the user's inputs, or without those on the ordinary made-up ones.

    On the other calls, the results need only be of the right kind, with their NaNs and infinities in the right places.
    """

    def __init__(
        self, original: Program, budget: float, *, has_given_inputs: bool, held_out: Collection[str] = ()
    ) -> None:
        self._budget, self._has_given_inputs, self._held_out = budget, has_given_inputs, held_out
        self._trusts_only_example = original.interface.example is not None and _takes_a_cache(original)
        self._quality = Quality(original)
        self._judged: list[str] = []
        #: For each slot, by the position of the call among those that are judged.
        self._deviations: dict[Slot, dict[int, Deviation]] = defaultdict(dict)
        self._is_unbounded = False

    def _binds_on(self, case: Case) -> bool:
        if self._has_given_inputs:
            return case.is_given
        return not case.made_up if self._trusts_only_example else not case.is_extreme

    def compare(self, calls: Sequence[Call], expected: Observation, observed: Sequence[Observation]) -> None:
        case = calls[-1].case
        if self._binds_on(case):
            self._judged.append(case.label)
        for slot, value in expected.items():
            others = [actual[slot] for actual in observed if slot in actual]
            for other in others:
                require_same_kind(slot, value, other, case.label)
            found = (deviation(numbers_in(value), numbers_in(other)) for other in others)
            worst = max(found, key=lambda each: each.distance, default=Deviation(0.0))
            if worst.distance == math.inf:
                self._is_unbounded = True
                raise Mismatch(f"{slot} has other NaNs or infinities on {case.label}")
            if self._binds_on(case):
                self._deviations[slot][len(self._judged) - 1] = worst
                self._quality.add(slot, value, others)

    def conclude(self, outline: Verification) -> Verification:
        errors, culprits = self._worst_of_each_call()
        error, failure = math.inf if self._is_unbounded else max(errors, default=0.0), outline.failure
        if failure is None and error > self._budget:
            worst = errors.index(error)
            excess = f"is off by {error:.3g}" if error < math.inf else "should be zero"
            failure = f"{culprits[worst]} on {self._judged[worst]} {excess}, and --max-error is {self._budget:g}"
        return replace(
            self._quality.added_to(outline),
            passed=failure is None,
            failure=failure,
            cases=self._judged,
            error=error,
            tolerance=self._budget,
            is_budget=True,
            bound=self._bound(errors) if self._has_given_inputs and outline.failure is None else None,
        )

    def _worst_of_each_call(self) -> tuple[list[float], dict[int, Slot]]:
        errors, culprits = [0.0] * len(self._judged), {}
        for slot, deviations in self._deviations.items():
            for call, error in zip(deviations, relative_errors(list(deviations.values())), strict=True):
                if error > errors[call]:
                    errors[call], culprits[call] = error, slot
        return errors, culprits

    def _bound(self, errors: list[float]) -> float:
        labelled = list(zip(self._judged, errors, strict=True))
        held_out = [error for label, error in labelled if label in self._held_out]
        return error_bound(held_out, [error for label, error in labelled if label not in self._held_out])


def _takes_a_cache(program: Program) -> bool:
    """Whether it takes tokens, and writes keys and values. Noise in place of those is unlike any real call."""
    inputs, written = list(filter(is_tensor, program.user_inputs)), volatile_values(program)
    caches = (node for node in inputs if dtype(node).is_floating_point and rank(node) >= _RANK_OF_A_CACHE)
    return not written.isdisjoint(caches) and not all(dtype(node).is_floating_point for node in inputs)
