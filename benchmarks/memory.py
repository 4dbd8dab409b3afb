"""Optimizes a decoder of 7 billion parameters with seeded weights, and prints a Markdown table of peak memory.

Needs disk for three times the model: 41 GB at the default size.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx import Node

import frostfold
from benchmarks import processes
from frostfold.common.sizes import GIB
from frostfold.files.container import open_archive
from frostfold.graph.nodes import dtype, shape
from frostfold.serialization import serde, writer
from frostfold.serialization.exported import from_exported
from sample_models.full_size import DecoderBlock

#: Whether each weight is scaled in the graph, and the options.
RUNS = {
    "default": (False, ""),
    "--no-verify --weights embedded": (False, "--no-verify --weights embedded"),
    "--target cpu": (False, "--target cpu"),
    "every weight folded": (True, ""),
}
_RUN_IN_STOCK_TORCH = """
import sys, torch
program = torch.export.load(sys.argv[1])
with torch.no_grad():
    assert program.module()(*program.example_inputs[0]).isfinite().all()
"""


class Scaled(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight * 0.75


def write_decoder(path: Path, layers: int, kind: torch.dtype, *, is_scaled: bool) -> None:
    """In the shape of Llama 2. It is exported without data, and each weight is made as it is written."""
    with torch.device("meta"):
        blocks = (DecoderBlock(4096, 4096, 11008) for _ in range(layers))
        model = nn.Sequential(nn.Embedding(32000, 4096), *blocks, nn.RMSNorm(4096), nn.Linear(4096, 32000, bias=False))
    for module in [module for module in model.to(kind).modules() if is_scaled and hasattr(module, "weight")]:
        nn.utils.parametrize.register_parametrization(module, "weight", Scaled())
    program = from_exported(torch.export.export(model, (torch.zeros(1, 8, dtype=torch.int64, device="meta"),)))
    program.tensors = {}
    program.interface = replace(program.interface, example=((torch.arange(8)[None],), {}))

    def seeded(node: Node) -> Tensor:
        values = torch.empty(shape(node), dtype=dtype(node))
        return values.uniform_(0.5, 1.5) if values.dim() == 1 else values.uniform_(-0.02, 0.02)

    torch.manual_seed(0)
    made = ((node, seeded(node)) for node in program.weights)
    writer.write(program, serde.encode_graph(program), made, set(), path, "embedded")


def largest_tensor(path: Path) -> int:
    with open_archive(path) as archive:
        return max(payload.span for payload in archive.payloads.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--also", default="", help="more options for every run, such as '--weights embedded'")
    parser.add_argument("--folder", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Run | Input | Seconds | Peak, GiB | Bound, GiB | Folded |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, output, stored = Path(folder, "model.pt2"), Path(folder, "out.pt2"), None
        for label, (is_scaled, options) in RUNS.items():
            if stored != is_scaled:
                write_decoder(
                    source, arguments.layers, getattr(torch, arguments.dtype), is_scaled=(stored := is_scaled)
                )
            flags = f"{options} {arguments.also} --quiet --report {folder}/report.json".split()
            usage = processes.run(processes.FROSTFOLD, "optimize", source, "-o", output, *flags)
            output.with_suffix(".safetensors").unlink(missing_ok=True)
            processes.run(sys.executable, "-c", _RUN_IN_STOCK_TORCH, output)
            output.unlink()
            report = json.loads(Path(folder, "report.json").read_text())
            share = sum(value["bytes"] for value in report["folded"]) / report["after"]["weight_bytes"]
            bound = 1 + 2 * largest_tensor(source) / GIB
            size = frostfold.format_size(source.stat().st_size)
            print(
                f"| {label} | {size} | {usage.seconds:.0f} | {usage.anonymous / GIB:.2f} | {bound:.2f} | {share:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
