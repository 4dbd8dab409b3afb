"""Counts the ops that the portable target removes, and checks that other compilers take its output."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

import frostfold
from benchmarks.contestants import NINE, Entry
from frostfold.verification.compare import error


def compiled(program: ExportedProgram, inputs: dict[str, Any], stem: Path) -> Any:
    return torch.compile(program.module(), fullgraph=True)(**inputs)


def ahead_of_time(program: ExportedProgram, inputs: dict[str, Any], stem: Path) -> Any:
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{stem}.aoti.pt2")
    return torch._inductor.aoti_load_package(package)(**inputs)


def through_onnx(program: ExportedProgram, inputs: dict[str, Any], stem: Path) -> Any:
    converted: Any = torch.onnx.export(program, verbose=False)
    return converted(**inputs)


CONSUMERS: dict[str, Callable[[ExportedProgram, dict[str, Any], Path], Any]] = {
    "torch.compile": compiled,
    "AOTInductor": ahead_of_time,
    "torch.onnx.export": through_onnx,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graphs", description=__doc__)
    parser.add_argument("models", nargs="*", default=[*NINE, "detr", "minilm-lora"])
    parser.add_argument("--consumers", action="store_true", help="also run each output through other compilers")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    ratios = []
    for name in arguments.models:
        entry, output = Entry(name, {}, arguments.folder), arguments.folder / "graph.pt2"
        report = frostfold.optimize(entry.exported, output, weights="embedded", verify=False).report
        ratios.append(report.after.ops / report.before.ops)
        left = {op: count for op, count in report.after.ops_by_kind.items() if "batch_norm" in op or "dropout" in op}
        print(f"| {name} | {report.before.ops} | {report.after.ops} | {1 - ratios[-1]:.0%} |", left or "", flush=True)
        for consumer, run in CONSUMERS.items() if arguments.consumers else ():
            with torch.no_grad():
                outputs = tree_leaves(run(torch.export.load(output), entry.inputs, output.with_suffix("")))
                pairs = zip(tree_leaves(entry.sample.module(**entry.inputs)), outputs, strict=True)
            print(f"  {consumer}: off by {max(error(*pair) for pair in pairs):.0e}", flush=True)
    print(f"| geometric mean | | | {1 - statistics.geometric_mean(ratios):.0%} |")


if __name__ == "__main__":
    main()
