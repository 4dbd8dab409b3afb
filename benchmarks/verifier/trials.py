"""One trial optimizes a model without verification, and then asks the verifier about the result."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import frostfold
from benchmarks.verifier.faults import Effect, Oracle, faults_in
from benchmarks.verifier.subjects import Subject


@dataclass(frozen=True)
class FaultTrial:
    name: str
    effect: Effect
    is_caught: bool


def _built(build: Callable[[], Subject], dtype: torch.dtype | None, seed: int) -> Subject:
    torch.manual_seed(seed)
    return build() if dtype is None else build().to(dtype)


def try_faults(build: Callable[[], Subject], dtype: torch.dtype, count: int, seed: int = 0) -> Iterator[FaultTrial]:
    """The faulty model is optimized too, so that the fault lies among the rounding of right rewrites."""
    subject = _built(build, dtype, seed)
    oracle, original = Oracle(subject), copy.deepcopy(subject).export()
    for fault in faults_in(subject, count, seed):
        candidate = frostfold.optimize(fault.subject.export(), verify=False).program
        verdict = frostfold.verify(original, candidate)
        is_caught = verdict.could_run and not verdict.passed
        yield FaultTrial(f"{fault.kind}: {fault.place}", oracle.effect_of(fault), is_caught)


def try_right(build: Callable[[], Subject], dtype: torch.dtype | None, target: str, seed: int = 0) -> str | None:
    """The false alarm, if there is one: verification failed, or made `optimize` leave out a rewrite."""
    subject = _built(build, dtype, seed)
    try:
        report = frostfold.optimize(subject.export(), target=target, inputs=subject.inputs).report
    except frostfold.VerificationFailed as error:
        return str(error)
    return next((warning for warning in report.warnings if warning.startswith("Left out")), None)
