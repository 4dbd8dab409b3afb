"""Times frostfold and its peers on sample models, in turns, and prints a Markdown table of speed-ups."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

os.environ["TORCHINDUCTOR_FREEZING"] = "1"

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.contestants import LABELS, SUITES, Entry, Run
from frostfold.api.bench import interleave
from frostfold.verification.compare import error

_WRONG = 2e-3
PAUSE = 0.05
USUAL = ["engine", "portable", "cpu_stock", "onnxruntime", "openvino"]
LEAD = "frostfold.load over the faster peer"


def race(model: str, contestants: list[str], folder: Path, seconds: float) -> dict[str, float]:
    """The median milliseconds of each contestant that runs and gives the original's outputs."""
    name, *sizes = model.split(",")
    entry = Entry(name, {key: int(size) for key, size in (pair.split("=") for pair in sizes)}, folder)
    expected = tree_leaves(entry.original()())
    runs: dict[str, Run] = {}
    for contestant in contestants:
        try:
            run = getattr(entry, contestant)()
            for _ in range(3):  # TorchScript optimizes on its second call
                outputs = tree_leaves(run())
            worst = max(error(one, torch.as_tensor(other)) for one, other in zip(expected, outputs, strict=True))
            if worst > _WRONG:
                raise ValueError(f"its outputs are off by {worst:.1e}")
        except Exception as problem:
            print(f"{model}: {LABELS[contestant]} is left out: {str(problem)[:200]}", file=sys.stderr)
        else:
            runs[contestant] = run
    return dict(zip(runs, map(statistics.median, interleave(list(runs.values()), seconds, PAUSE)), strict=True))


def row(label: str, milliseconds: str, speedups: dict[str, float], contestants: list[str]) -> str:
    cells = [f"{speedups[name]:.2f}" if name in speedups else "n/a" for name in [*contestants[1:], LEAD]]
    return f"| {' | '.join([label, milliseconds, *cells])} |"


def speedups_of(medians: dict[str, float]) -> dict[str, float]:
    speedups = {name: medians["original"] / median for name, median in medians.items()}
    if {"engine", "onnxruntime", "openvino"} <= medians.keys():
        speedups[LEAD] = min(medians["onnxruntime"], medians["openvino"]) / medians["engine"]
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("models", nargs="*", default=["main"], help=f"{', '.join(SUITES)}, or such as minilm,batch=8")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", nargs="+", choices=list(LABELS)[1:], default=USUAL)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contestant on each model")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--save", type=Path, help="write the speed-ups as JSON, for benchmarks.chart")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    contestants = ["original", *arguments.only]

    print(f"| Model | {' | '.join(['original, ms', *(LABELS[name] for name in arguments.only), LEAD])} |")
    print("|---" + "|--:" * (len(contestants) + 1) + "|")
    results = {}
    for model in (model for given in arguments.models for model in SUITES.get(given, [given])):
        with torch.no_grad():
            medians = race(model, contestants, arguments.folder, arguments.seconds)
        results[model] = speedups_of(medians)
        print(row(model, f"{medians['original']:.1f}", results[model], contestants), flush=True)
    complete = (name for name in [*contestants, LEAD] if all(name in speedups for speedups in results.values()))
    means = {name: statistics.geometric_mean(speedups[name] for speedups in results.values()) for name in complete}
    print(row("geometric mean", "", means, contestants))
    if arguments.save:
        arguments.save.write_text(json.dumps(results | {"geometric mean": means}, indent=1))


if __name__ == "__main__":
    main()
