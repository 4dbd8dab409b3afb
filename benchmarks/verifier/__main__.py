"""`python -m benchmarks.verifier` measures the figures of docs/verification.md."""

import argparse
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch

from benchmarks.verifier import real_models, subjects
from benchmarks.verifier.subjects import Subject
from benchmarks.verifier.trials import try_faults, try_right

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Half precision is slow without its instructions. Of the two, bf16 has the more noise for a fault to hide in.
_REAL_DTYPES = (torch.float32, torch.bfloat16)
_TARGETS = ("portable", "cpu")
_FAULTS_IN_A_SMALL_MODEL, _FAULTS_IN_A_REAL_MODEL = 12, 8
_REPEATS = 2


def report_faults(
    title: str, models: Mapping[str, Callable[[], Subject]], dtypes: Sequence[torch.dtype], count: int, seed: int
) -> None:
    for dtype in dtypes:
        trials = {
            (name, number): trial
            for offset, (name, build) in enumerate(models.items())
            for number, trial in enumerate(try_faults(build, dtype, count, seed * len(models) + offset))
        }
        changing = {key: trial for key, trial in trials.items() if trial.effect.changes_an_output}
        missed = {key: trial for key, trial in changing.items() if not trial.is_caught}
        print(f"| {title}, {dtype} | {len(trials)} | {len(changing)} | {len(changing) - len(missed)} |", flush=True)
        for (name, _), trial in missed.items():
            effect = trial.effect
            print(f"Missed in {name}, {trial.name}: {effect.of_fault:.1e}, beside rounding of {effect.of_rounding:.1e}")


def report_alarms(title: str, alarms: Mapping[str, str | None]) -> None:
    raised = {key: alarm for key, alarm in alarms.items() if alarm is not None}
    print(f"| {title} | {len(alarms)} | {len(raised)} |", flush=True)
    for key, alarm in raised.items():
        print(f"False alarm in {key}: {alarm}")


def measure_faults(sizes: list[str], seed: int) -> None:
    print("| Models | Faults | Change an output | Caught |\n|---|--:|--:|--:|")
    if "small" in sizes:
        report_faults("Small", subjects.ORDINARY, _DTYPES, _FAULTS_IN_A_SMALL_MODEL, seed)
    if "real" in sizes:
        report_faults("Real", real_models.ORDINARY, _REAL_DTYPES, _FAULTS_IN_A_REAL_MODEL, seed)


def measure_alarms(sizes: list[str], seed: int) -> None:
    print("| Models | Optimizations | False alarms |\n|---|--:|--:|")
    if "small" in sizes:
        for dtype in _DTYPES:
            runs = enumerate(product(subjects.TOUCHY.items(), _TARGETS, range(_REPEATS)), start=1000 * seed)
            alarms = {
                f"{name} for {target}, seed {number}": try_right(build, dtype, target, number)
                for number, ((name, build), target, _) in runs
            }
            report_alarms(f"Small, {dtype}", alarms)
    if "real" in sizes:
        for name, (build, conversion) in real_models.TOUCHY.items():
            report_alarms(name, {target: try_right(build, conversion, target, seed) for target in _TARGETS})


def main() -> None:
    parts = {"faults": measure_faults, "alarms": measure_alarms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--models", choices=("small", "real"))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, measure in parts.items():
        if given.only in (None, name):
            measure([given.models] if given.models else ["small", "real"], given.seed)


if __name__ == "__main__":
    main()
