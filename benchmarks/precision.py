"""Races `--precision auto` against the peers' own lower precisions, and measures each one's error on real inputs."""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import frostfold
from benchmarks.contestants import NINE, Entry, onnxruntime_on, openvino_on
from benchmarks.race import PAUSE
from benchmarks.real_inputs import Inputs, real_inputs
from frostfold.api.bench import interleave
from frostfold.verification.compare import relative_error

_BASELINE = "ONNX Runtime fp32"


def optimized(entry: Entry, inputs: list[Inputs], max_error: float) -> Callable[..., Any]:
    output, start = entry.exported.with_suffix(".auto.pt2"), time.perf_counter()
    report = frostfold.optimize(
        entry.exported, output, inputs=inputs, target="cpu", weights="embedded", precision="auto", max_error=max_error
    ).report
    layers = Counter(layer.precision for layer in report.precision.layers) if report.precision else {}
    print(f"{output.name}: {time.perf_counter() - start:.0f} s, layers {dict(layers)}", file=sys.stderr)
    return frostfold.load(output)


def dynamic_int8(onnx: Path) -> Path:
    """Matrix products only: its integer convs are slower than its fp32 ones."""
    import onnx as protos
    from onnxruntime.quantization import quantize_dynamic

    path = onnx.with_suffix(".int8.onnx")
    if not path.exists():
        model = protos.load(onnx)
        del model.graph.value_info[:]  # the quantizer transposes weights, and then trips over their recorded shapes
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return path


def race(model: str, folder: Path, seconds: float, max_error: float) -> dict[str, tuple[float, float]]:
    """For each contestant: its speed-up over the baseline, and its worst error on inputs that frostfold never saw."""
    entry = Entry(model, {}, folder)
    given, unseen = real_inputs(model, entry.inputs)
    module = optimized(entry, given, max_error)
    runs: dict[str, Callable[[Inputs], Any]] = {
        "frostfold auto": lambda inputs: module(**inputs),
        "OpenVINO bf16": openvino_on(entry.onnx, "bf16"),
        "ONNX Runtime int8": onnxruntime_on(dynamic_int8(entry.onnx)),
        "OpenVINO fp32": openvino_on(entry.onnx, "f32"),
        _BASELINE: onnxruntime_on(entry.onnx),
    }
    errors = dict.fromkeys(runs, 0.0)
    for inputs in unseen:
        expected = tree_leaves(entry.sample.module(**inputs))
        for name, run in runs.items():
            pairs = zip(expected, tree_leaves(run(inputs)), strict=True)
            errors[name] = max(errors[name], *(relative_error(one, torch.as_tensor(other)) for one, other in pairs))
    samples = interleave([partial(run, unseen[0]) for run in runs.values()], seconds, PAUSE)
    medians = dict(zip(runs, map(statistics.median, samples), strict=True))
    return {name: (medians[_BASELINE] / medians[name], errors[name]) for name in runs if name != _BASELINE}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("models", nargs="*", default=NINE)
    parser.add_argument("--max-error", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contestant on each model")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    rows: list[dict[str, tuple[float, float]]] = []
    for model in arguments.models:
        with torch.no_grad():
            rows.append(race(model, arguments.folder, arguments.seconds, arguments.max_error))
        if len(rows) == 1:
            print(f"| Model | {' | '.join(rows[0])} |\n|---{'|--:' * len(rows[0])}|")
        cells = (f"{speedup:.2f} ({error:.3f})" for speedup, error in rows[-1].values())
        print(f"| {model} | {' | '.join(cells)} |", flush=True)
    means = (statistics.geometric_mean(row[name][0] for row in rows) for name in rows[0])
    print(f"| geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
