"""Races int16 and `auto` against the peers and their lower precisions, and measures each one's error on real inputs."""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import frostfold
from benchmarks.contestants import NINE, Entry, onnxruntime_on, openvino_on
from benchmarks.race import PAUSE
from benchmarks.real_inputs import Inputs, real_inputs
from benchmarks.tool import print_row
from frostfold.api.bench import interleave
from frostfold.verification.compare import relative_error

_IN_FP32 = ("ONNX Runtime fp32", "OpenVINO fp32")
_AUTO = "frostfold auto"
Run = Callable[[Inputs], Any]


@dataclass(frozen=True)
class Score:
    """One contestant on one model."""

    #: Over the faster of the peers in fp32.
    speedup: float
    #: The worst output's, on each input that frostfold never saw.
    errors: list[float]

    def __str__(self) -> str:
        return f"{self.speedup:.2f} ({max(self.errors):.2g})"


def optimized(entry: Entry, label: str, **options: Any) -> Run:
    """The file is made only if it is not there. The choices of `auto` follow the processor, so each needs a folder."""
    output, start = entry.exported.with_suffix(f".{label}.pt2"), time.perf_counter()
    if not output.exists():
        report = frostfold.optimize(entry.exported, output, weights="embedded", **options).report
        layers = Counter(layer.precision for layer in report.precision.layers) if report.precision else {}
        print(f"{output.name}: {time.perf_counter() - start:.0f} s, {dict(layers)}", *report.warnings, file=sys.stderr)
    module = frostfold.load(output)
    return lambda inputs: module(**inputs)


def dynamic_int8(onnx: Path) -> Path:
    """Matrix products only: its integer convs are slower than its fp32 ones."""
    path = onnx.with_suffix(".int8.onnx")
    if not path.exists():
        import onnx as protos
        from onnxruntime.quantization import quantize_dynamic

        model = protos.load(onnx)
        del model.graph.value_info[:]  # the quantizer transposes weights, and then trips over their recorded shapes
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return path


def race(model: str, folder: Path, seconds: float, max_error: float) -> dict[str, Score]:
    entry = Entry(model, {}, folder)
    given, unseen = real_inputs(model, entry.inputs)
    runs = {
        "frostfold int16": optimized(entry, "int16", precision="int16", verify=False),
        _AUTO: optimized(entry, f"auto-{max_error:g}", precision="auto", inputs=given, max_error=max_error),
        "OpenVINO bf16": openvino_on(entry.onnx, "bf16"),
        "ONNX Runtime int8": onnxruntime_on(dynamic_int8(entry.onnx)),
        _IN_FP32[0]: onnxruntime_on(entry.onnx),
        _IN_FP32[1]: openvino_on(entry.onnx, "f32"),
    }
    errors: dict[str, list[float]] = {name: [] for name in runs}
    for inputs in unseen:
        expected = tree_leaves(entry.sample.module(**inputs))
        for name, run in runs.items():
            actual = map(torch.as_tensor, tree_leaves(run(inputs)))
            errors[name].append(max(relative_error(*pair) for pair in zip(expected, actual, strict=True)))
    samples = interleave([partial(run, unseen[0]) for run in runs.values()], seconds, PAUSE)
    medians = dict(zip(runs, map(statistics.median, samples), strict=True))
    baseline = min(medians[name] for name in _IN_FP32)
    return {name: Score(baseline / medians[name], errors[name]) for name in runs}


def within_budget(errors: list[float], max_error: float) -> str:
    return f"{sum(error <= max_error for error in errors)} of {len(errors)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("models", nargs="*", default=NINE)
    parser.add_argument("--max-error", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contestant on each model")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="files that are there are used again")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    rows: list[dict[str, Score]] = []
    for model in arguments.models:
        with torch.no_grad():
            row = race(model, arguments.folder, arguments.seconds, arguments.max_error)
        if not rows:
            print_row("Model", *row, "auto within its budget")
            print("|---" + "|--:" * (len(row) + 1) + "|")
        rows.append(row)
        print_row(model, *row.values(), within_budget(row[_AUTO].errors, arguments.max_error))
    means = (f"{statistics.geometric_mean(row[name].speedup for row in rows):.2f}" for name in rows[0])
    all_errors = [error for row in rows for error in row[_AUTO].errors]
    print_row("geometric mean", *means, within_budget(all_errors, arguments.max_error))


if __name__ == "__main__":
    main()
