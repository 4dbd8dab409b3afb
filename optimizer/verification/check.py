"""Calls two programs side by side, many times, and compares all that a caller could observe."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.common.errors import InputRejected, first_line
from frostfold.common.given_inputs import Inputs
from frostfold.graph import pytrees
from frostfold.graph.devices import is_available
from frostfold.graph.nodes import aten, dtype, is_tensor, operand, packet, rank, shape, walk
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import Case, InputMaker
from frostfold.graph.tensors import share_storage
from frostfold.report.records import Verification
from frostfold.runtime.onednn.marked_layers import marked_layers, unmarked
from frostfold.verification import compare
from frostfold.verification.runner import Runner

# A tensor this small has no typical magnitude of its own, so its values from all calls are judged together.
_TINY = 64
_AFTER_LOGITS = ops.RESHAPES | ops.CASTS | ops.named("softmax log_softmax _softmax _log_softmax alias contiguous")


class _Mismatch(Exception):
    pass


def check(
    original: Program,
    candidate: Program,
    *,
    inputs: Inputs | None = None,
    exact: bool = False,
    budget: float | None = None,
) -> Verification:
    """With a `budget`, that much relative L2 error is allowed. Without, only what rounding explains."""
    # A pinned program rightly refuses the sizes that the original admits.
    maker = InputMaker(candidate if candidate.provenance.is_pinned else original)
    cases = maker.cases(inputs)
    device = _device_for(candidate)
    if budget is None:
        judge = _Judge(0.0 if exact else _tolerance(original), device)
        # Layers that an earlier run lowered are compared as the file states them.
        candidate = unmarked(candidate) if marked_layers(candidate) else candidate
    else:
        judge = _BudgetJudge(
            budget, device, _logits(original), {case.label for case in cases if inputs is None or case.is_given}
        )
    try:
        _require_same_interface(original, candidate)
        candidates = [Runner(candidate, device)]
        if candidate.provenance.target != "portable" or marked_layers(candidate):
            candidates.append(Runner(candidate, device, as_loaded=True))
        # Each device has its own random numbers.
        is_random = any(map(ops.is_random, walk(original.graph)))
        reference = Runner(original, device if is_random else _device_for(original))
        for runner in candidates:
            runner.watch(reference.state)
        judge.run(reference, candidates, cases)
        _require_admitted(maker.largest(), candidates[0])
    except _Mismatch as mismatch:
        return judge.verdict(str(mismatch))
    return judge.verdict(None)


def _device_for(program: Program) -> str:
    return program.device if is_available(program.device) else "cpu"


def _tolerance(program: Program) -> float:
    computed = (node for node in walk(program.graph) if node.op == "call_function" and is_tensor(node))
    dtypes = {dtype(node).to_real() for node in computed}
    return max((compare.TOLERANCES[each] for each in dtypes if each in compare.TOLERANCES), default=0.0)


def _require_same_interface(original: Program, candidate: Program) -> None:
    for part, kind in (("in_spec", "inputs"), ("out_spec", "outputs")):
        one, other = (getattr(program.interface, part) for program in (original, candidate))
        differ_as_text = isinstance(one, str) and isinstance(other, str) and one != other
        if differ_as_text or pytrees.decode(one, builtin_only=True) != pytrees.decode(other, builtin_only=True):
            raise _Mismatch(f"the programs' {kind} are not nested or named alike")


def _require_admitted(inputs: Iterable[list[Any]], candidate: Runner) -> None:
    try:
        for flat in inputs:
            candidate.calling.check(flat)
    except InputRejected as error:
        raise _Mismatch(f"the second program admits fewer sizes: {first_line(error)}") from error


class _Judge:
    def __init__(self, tolerance: float, device: str) -> None:
        self._tolerance, self._device = tolerance, device
        self._error = 0.0
        self._labels: list[str] = []
        self._could_run = True
        self._tiny: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def verdict(self, failure: str | None) -> Verification:
        return Verification(
            failure is None, self._could_run, self._labels, self._error, self._tolerance, failure, self._device
        )

    def run(self, original: Runner, candidates: Sequence[Runner], cases: Sequence[Case]) -> None:
        for seed, case in enumerate(cases):
            try:
                expected = original(case.inputs, seed)
            except Exception as error:
                if not case.made_up or (case is cases[-1] and not self._labels):
                    self._could_run = False
                    raise _Mismatch(f"the original itself fails on {case.label}: {first_line(error)}") from error
                for runner in (original, *candidates):
                    runner.reset()
                continue
            self._labels.append(case.label)
            observed = [self._call(candidate, case, seed) for candidate in candidates]
            for actual in observed:
                self._compare_all(expected, actual, case.label)
            _scribble(expected, observed)
        for name, pairs in self._tiny.items():
            self._measure(name, torch.cat([one for one, _ in pairs]), torch.cat([other for _, other in pairs]), "")

    def _call(self, candidate: Runner, case: Case, seed: int) -> dict[str, Any]:
        try:
            return candidate(case.inputs, seed)
        except Exception as error:
            raise _Mismatch(f"the second program fails on {case.label}: {first_line(error)}") from error

    def _compare_all(self, expected: dict[str, Any], actual: dict[str, Any], label: str) -> None:
        # State under another name cannot be compared, but it shows in the outputs of later calls.
        for name in (name for name in expected if name in actual):
            one, other = expected[name], actual[name]
            if _kind(one) != _kind(other):
                raise _Mismatch(f"{name} is {_kind(other)} instead of {_kind(one)} on {label}")
            if isinstance(one, (int, float)):
                one, other = (
                    torch.tensor(v, dtype=torch.float64 if isinstance(v, float) else None) for v in (one, other)
                )
            if isinstance(one, Tensor):
                self._compare(name, one.to_dense().cpu(), other.to_dense().cpu(), label)

    def _compare(self, name: str, expected: Tensor, actual: Tensor, label: str) -> None:
        if expected.numel() <= _TINY:
            self._tiny[name].append((expected.flatten().clone(), actual.flatten().clone()))
        else:
            self._measure(name, expected, actual, f" on {label}")

    def _measure(self, name: str, expected: Tensor, actual: Tensor, where: str) -> None:
        error = compare.error(expected, actual)
        self._error = max(self._error, error)
        if error == float("inf"):
            kind = "NaNs, infinities or zeros" if expected.is_floating_point() else "values"
            raise _Mismatch(f"{name} has other {kind}{where}")
        if error > self._tolerance:
            raise _Mismatch(f"{name} is off by {error:.1e}{where}, and the tolerance is {self._tolerance:.1e}")


class _BudgetJudge(_Judge):
    """The budget binds on the cases in `judged`. The others are noise, and need only give the right kind of result."""

    def __init__(self, budget: float, device: str, logits: set[str], judged: set[str]) -> None:
        super().__init__(budget, device)
        self._logits, self._judged = logits, judged
        self._worst = ""
        self._agreements: dict[tuple[str, str], Tensor] = {}

    def verdict(self, failure: str | None) -> Verification:
        if failure is None and self._error > self._tolerance:
            failure = f"{self._worst} is off by {self._error:.3g}, and --max-error is {self._tolerance:g}"
        top1 = float(torch.cat([*self._agreements.values()]).float().mean()) if self._agreements else None
        judged = [label for label in self._labels if label in self._judged]
        return replace(super().verdict(failure), cases=judged, is_budget=True, top1_agreement=top1)

    def _compare(self, name: str, expected: Tensor, actual: Tensor, label: str) -> None:
        error = compare.relative_error(expected, actual)
        if error == float("inf"):
            self._error = error
            raise _Mismatch(f"{name} has other NaNs, infinities or zeros on {label}")
        if label not in self._judged:
            return
        if error > self._error:
            self._error, self._worst = error, f"{name} on {label}"
        if name in self._logits and expected.numel():
            agrees = (expected.argmax(-1) == actual.argmax(-1)).flatten()
            self._agreements[name, label] = agrees & self._agreements.get((name, label), agrees)


def _logits(program: Program) -> set[str]:
    """The outputs that come straight from a linear layer, or from its softmax."""

    def is_logits(node: Node) -> bool:
        while packet(node) in _AFTER_LOGITS:
            node = operand(node)
        return packet(node) in (aten.linear, aten.addmm)

    outputs = enumerate(program.user_outputs())
    return {
        f"output {index}"
        for index, node in outputs
        if is_tensor(node) and rank(node) and shape(node)[-1] != 1 and is_logits(node)
    }


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__ if isinstance(value, (int, float)) else repr(value)


def _scribble(expected: dict[str, Any], observed: list[dict[str, Any]]) -> None:
    """Edit the outputs as a caller may. If one is a stored constant in disguise, the next call shows it."""
    state = [value for name, value in expected.items() if name.startswith("state")]
    for name, value in expected.items():
        if (
            name.startswith("output")
            and isinstance(value, Tensor)
            and not any(map(share_storage, state, repeat(value)))
        ):
            for values in (expected, *observed):
                with suppress(RuntimeError):  # an expanded tensor cannot be written
                    values[name].add_(torch.ones_like(values[name]))
