"""Finds the rewrite that makes a program fail verification, by planning with ever fewer of them."""

import time
from collections.abc import Collection

from frostfold.pipeline.planning import Planner
from frostfold.pipeline.sinks import OnTrial
from frostfold.report.records import Rewrite, Verification
from frostfold.rewriting.journal import Journal
from frostfold.verification.check import check

_MOST_REPAIRS = 6
# For all the searches of a run together.
_SECONDS = 60.0


class Repairs:
    """What the plans of one run leave out, with a warning for each repair."""

    def __init__(self, skipped: Collection[str]) -> None:
        self.warnings: list[str] = []
        self._skipped = set(skipped)
        self._culprits: list[Rewrite] = []
        self._seconds_left = _SECONDS

    def journal(self, limit: int | None = None) -> Journal:
        """For a plan with the repairs so far, which stops after `limit` rewrites."""
        return Journal(set(self._skipped), {(culprit.rule, culprit.node) for culprit in self._culprits}, limit)

    def leave_out_culprit(self, planner: Planner, rewrites: list[Rewrite], verdict: Verification) -> bool:
        """A plan with these rewrites got this verdict. Returns whether there is something more to leave out."""
        if len(self.warnings) == _MOST_REPAIRS:
            return False
        suspects, verdict = self._bisect(planner, rewrites, verdict)
        if len(suspects) == 1:
            self._leave_out_rewrite(suspects[0], verdict)
        elif suspects:
            self._leave_out_rules(suspects, verdict)
        return bool(suspects)

    def _bisect(
        self, planner: Planner, rewrites: list[Rewrite], verdict: Verification
    ) -> tuple[list[Rewrite], Verification]:
        """The rewrites among which the first faulty one lies, and the verdict on the shortest plan that failed.

        There are several if time ran out. There are none if the fault lies elsewhere: a plan fails without any
        rewrite, or passes with all of them when it is not written.
        """
        original, options = planner.original, planner.options
        silent = planner.for_trials(options)
        # A plan with `passing` rewrites passes, and one with `failing` fails. Both start outside the possible counts.
        passing, failing = -1, len(rewrites) + 1
        while failing - passing > 1 and self._seconds_left > 0:
            start, middle = time.perf_counter(), (passing + failing) // 2
            program = OnTrial().materialize(silent.plan(self.journal(limit=middle)))
            trial = check(original, program, inputs=options.inputs, exact=options.exact)
            if trial.passed:
                passing = middle
            else:
                failing, verdict = middle, trial
            self._seconds_left -= time.perf_counter() - start
        return rewrites[max(passing, 0) : failing], verdict

    def _leave_out_rewrite(self, culprit: Rewrite, verdict: Verification) -> None:
        where = f" ({culprit.source})" if culprit.source else ""
        warning = f"Left out {culprit.rule} at {culprit.node}{where}: with it, the result failed verification: "
        warning += f"{verdict.failure}."
        if any(earlier.rule == culprit.rule for earlier in self._culprits):
            self._skipped.add(culprit.rule)
            warning += " This rule was to blame twice, so it was left out everywhere."
        self._culprits.append(culprit)
        self.warnings.append(warning)

    def _leave_out_rules(self, suspects: list[Rewrite], verdict: Verification) -> None:
        names = sorted({suspect.rule for suspect in suspects})
        self._skipped.update(names)
        self.warnings.append(
            f"Left out {', '.join(names)} everywhere: the result failed verification, and the search for the one "
            f"rewrite to blame was stopped after {_SECONDS:g} seconds. With them, {verdict.failure}."
        )
