"""What `check` asks of a judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from frostfold.graph.cases import Case
from frostfold.report.records import Verification
from frostfold.verification.observations import Observation


@dataclass(frozen=True)
class Call:
    """A case, with all else that it takes to repeat it."""

    case: Case
    seed: int
    #: How many steps all of a run's loops may take together.
    most_steps: int | None
    #: Otherwise the device may use TF32, where the caller's settings allow it.
    in_full_precision: bool = True


class Judge(Protocol):
    """Decides whether differences are allowed, and keeps the figures for the report."""

    def compare(self, calls: Sequence[Call], expected: Observation, observed: Sequence[Observation]) -> None:
        """Raises `Mismatch`. `calls` are those since the state was last reset, and the last of them was observed."""

    def conclude(self, outline: Verification) -> Verification:
        """Fill in the figures."""
