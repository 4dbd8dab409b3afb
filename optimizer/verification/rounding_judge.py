"""Allows the differences that the original's own rounding noise explains, and no others."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from frostfold.graph.program import Program
from frostfold.report.records import Verification
from frostfold.verification.allowance import negligible
from frostfold.verification.compare import error, gaps, magnitudes
from frostfold.verification.decisions import slots_that_can_jump
from frostfold.verification.judge import Call
from frostfold.verification.noise import SEARCH_GAIN, Noise
from frostfold.verification.observations import Mismatch, Observation, Role, Slot, numbers_in, require_same_kind
from frostfold.verification.perturbation import Perturbation
from frostfold.verification.runner import Runner
from frostfold.verification.second_look import deserves_second_look, find_fault, finite_part

# Runs stop as soon as they explain every difference, which usually takes one to three.
_USUAL_RUNS, _MOST_RUNS = 8, 24
# A near tie falls the other way in only a third of the runs, and a tensor may hold thousands.
_MOST_RUNS_FOR_TIES = 48


@dataclass
class _Difference:
    """A value that the two programs do not agree on exactly."""

    slot: Slot
    #: Gives the tensor to compare, from what a run has in the slot.
    read: Callable[[Any], Tensor]
    expected: Tensor
    gaps: Tensor
    negligible: Tensor
    noise: Noise | None = None

    @property
    def allowed(self) -> Tensor:
        return self.negligible if self.noise is None else self.negligible.maximum(self.noise.allowed)

    def entries_pass(self) -> bool:
        return bool((self.gaps <= self.allowed).all())


class RoundingJudge:
    """First tries the cheap test. What fails it is held to noise that is measured on the same call."""

    def __init__(self, original: Program, candidate: Program, device: str, *, exact: bool) -> None:
        """`device` is where the original runs."""
        self._original, self._candidate, self._device, self._exact = original, candidate, device, exact
        self._owes_second_look = deserves_second_look(original)
        self._perturbation = Perturbation()
        self._error = self._tolerance = 0.0
        self._noise: float | None = None
        self._ties = 0

    @cached_property
    def _perturbed(self) -> Runner:
        return Runner(self._original, self._device, edit=self._perturbation)

    @cached_property
    def _can_jump(self) -> set[Slot]:
        return slots_that_can_jump(self._original)

    def conclude(self, outline: Verification) -> Verification:
        return replace(outline, error=self._error, tolerance=self._tolerance, noise=self._noise, ties=self._ties)

    def compare(self, calls: Sequence[Call], expected: Observation, observed: Sequence[Observation]) -> None:
        label, doubtful = calls[-1].case.label, []
        for actual in observed:
            for difference in self._differences(expected, actual, label):
                if difference.entries_pass():
                    self._accept(difference)
                elif self._exact:
                    raise self._rejection(difference, label)
                else:
                    doubtful.append(difference)
        if unexplained := self._unexplained(doubtful, calls):
            raise self._rejection(unexplained, label)
        # The example is passed over, since it may be all ones or zeros.
        if self._owes_second_look and doubtful and calls[-1].seed > 0:
            self._owes_second_look = False
            self._look_again(calls[-1], expected, observed[0], {difference.slot for difference in doubtful})

    def _look_again(self, call: Call, expected: Observation, actual: Observation, slots: set[Slot]) -> None:
        smooth = [slot for slot in expected if slot in slots - self._can_jump and slot.role is Role.OUTPUT]
        differences = {slot: finite_part(actual[slot]) - finite_part(expected[slot]) for slot in smooth}
        if differences and (fault := find_fault(self._original, self._candidate, call, differences)):
            slot, explained = fault
            self._error = error(finite_part(expected[slot]), finite_part(actual[slot]))
            self._tolerance = self._error * explained
            raise self._off_by_too_much(slot, call.case.label)

    def _differences(self, expected: Observation, actual: Observation, label: str) -> Iterator[_Difference]:
        # State under another name cannot be compared, but it shows in the outputs of later calls.
        for slot in (slot for slot in expected if slot in actual):
            read: Callable[[Any], Tensor] = numbers_in
            if self._may_differ_in_size(slot, expected[slot], actual[slot]):
                read = _sizes_of
            else:
                require_same_kind(slot, expected[slot], actual[slot], label)
            one, other = read(expected[slot]), read(actual[slot])
            if not torch.equal(one, other) and (sizes := gaps(one, other)).any():
                allowed = torch.zeros_like(sizes) if self._exact else negligible(one, sizes)
                yield _Difference(slot, read, one, sizes, allowed)

    def _may_differ_in_size(self, slot: Slot, one: Any, other: Any) -> bool:
        """A threshold can decide how many entries there are. Then the sizes are the discrete value to judge."""
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.shape == other.shape:
            return False
        return (one.dtype, one.dim()) == (other.dtype, other.dim()) and slot in self._can_jump

    def _unexplained(self, doubtful: list[_Difference], calls: Sequence[Call]) -> _Difference | None:
        """Run the perturbed original until its noise explains each difference. Returns one that it does not."""
        if doubtful and self._original.run_as_exported is not None:
            self._centre_on_plain_graph(doubtful, calls)
        run = 0
        while doubtful:
            gain = 1.0 if run < _USUAL_RUNS else SEARCH_GAIN
            perturbed = self._run_perturbed(calls, run, gain)
            run += 1
            remaining = []
            for difference in doubtful:
                noise = difference.noise = difference.noise or Noise(difference.expected)
                if perturbed is not None:
                    noise.add(difference.read(perturbed[difference.slot]), gain)
                if difference.entries_pass() and self._excess(difference) <= 1:
                    self._accept(difference)
                elif self._gives_up(difference, noise, run):
                    return difference
                else:
                    remaining.append(difference)
            doubtful = remaining
        return None

    def _centre_on_plain_graph(self, doubtful: list[_Difference], calls: Sequence[Call]) -> None:
        """The perturbed graph is the one without tensor subclasses. A fault in making it must not pass for noise."""
        plain = self._run_perturbed(calls, seed=0, gain=0.0)
        for difference in doubtful:
            centre = None if plain is None else difference.read(plain[difference.slot])
            if centre is None or centre.shape != difference.expected.shape:
                raise self._rejection(difference, calls[-1].case.label)
            difference.noise = Noise(centre.clone())

    def _gives_up(self, difference: _Difference, noise: Noise, runs: int) -> bool:
        if difference.slot in self._can_jump:
            return runs == _MOST_RUNS_FOR_TIES
        return runs == _MOST_RUNS or noise.is_hopeless(difference.gaps, difference.allowed)

    def _run_perturbed(self, calls: Sequence[Call], seed: int, gain: float) -> Observation | None:
        """None if the moved values trip a check in the program. State gathers noise, so earlier calls are repeated."""
        runner = self._perturbed
        self._perturbation.choose(seed, gain)
        runner.reset()
        try:
            for call in calls[:-1] if runner.has_state else ():
                runner(call)
            return runner(calls[-1])
        except Exception:
            return None

    def _excess(self, difference: _Difference) -> float:
        """One tie can move every entry at once, so a value that can jump is judged only entry by entry."""
        if difference.noise is None or difference.slot in self._can_jump or not difference.expected.is_floating_point():
            return 0.0
        return difference.noise.excess(difference.gaps, difference.negligible)

    def _accept(self, difference: _Difference) -> None:
        if not difference.expected.is_floating_point():
            self._ties += int(difference.gaps.count_nonzero())
            self._noise = self._noise or 0.0
            return
        # An entry on the edge of overflow is a tie too.
        is_tie = difference.gaps.isinf()
        self._ties += int(is_tie.sum())
        largest, tolerance = self._figures(difference, ignored=is_tie)
        if largest > self._error:
            self._error, self._tolerance = largest, tolerance

    def _rejection(self, difference: _Difference, label: str) -> Mismatch:
        slot, fails = difference.slot, difference.gaps > difference.allowed
        if not difference.expected.is_floating_point():
            self._error = math.inf
            if difference.read is _sizes_of:
                return Mismatch(f"{slot} has other sizes than {difference.expected.tolist()} on {label}")
            return Mismatch(f"{slot} has other values in {int(fails.sum()):,} of {fails.numel():,} entries on {label}")
        if fails.any():
            self._error, self._tolerance = self._figures(difference, ignored=~fails)
        else:
            self._error, _ = self._figures(difference, ignored=difference.gaps.isinf())
            self._tolerance = self._error / self._excess(difference)
        if self._error == math.inf:
            return Mismatch(f"{slot} has other NaNs, infinities or zeros on {label}")
        return self._off_by_too_much(slot, label)

    def _off_by_too_much(self, slot: Slot, label: str) -> Mismatch:
        limit = "--exact allows none" if self._exact else f"rounding explains {self._tolerance:.1e}"
        return Mismatch(f"{slot} is off by {self._error:.1e} on {label}, and {limit}")

    def _figures(self, difference: _Difference, ignored: Tensor) -> tuple[float, float]:
        """The largest error and the tolerance at its entry. Also notes the noise, which is in the same units."""
        scales = magnitudes(difference.expected)
        if difference.noise is not None:
            self._noise = max(self._noise or 0.0, float((difference.noise.deviations() / scales).max()))
        largest, worst = (difference.gaps / scales).masked_fill_(ignored, 0).flatten().max(dim=0)
        return float(largest), float(difference.allowed.flatten()[worst] / scales.flatten()[worst])


def _sizes_of(value: Tensor) -> Tensor:
    return torch.tensor(value.shape)
