"""Writes one small file of each kind: `python -m tests.stored_files FOLDER`. Those in `integers/` need format 2.

`tests/files/released/` holds archives of such folders, which later releases must open. So the model must not change.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch.ao.quantization.fx._decomposed
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.targets.tuning import Tuner
from tests.support import Model, export

#: The options that each file is optimized with.
VARIANTS = {
    "both": {"weights": "both"},
    "external": {"weights": "external"},
    "cpu": {"weights": "external", "target": "cpu"},
    "fused": {"fuse": {"mine": ["tanh", "mul", "add"]}},
    "bf16": {"precision": "bf16", "max_error": 0.05},
    "int8": {"precision": "int8", "max_error": 0.05},
}
#: The precisions of `wide_network`, each with its budget.
INTEGERS = {"int16": 0.001, "int8": 0.05, "int8-weights": 0.05, "int4-weights": 0.3}


def waves(*sizes, phase=0.0):
    """Values that do not depend on a random generator."""
    return (torch.arange(torch.Size(sizes).numel()).double() * 1.7 + phase).sin().float().view(sizes)


def network():
    def forward(m, x):
        features = m.norm(m.conv(x)).relu().mean((2, 3))
        return m.head(features).tanh() * m.calls.add_(1) + torch.arange(3).exp()

    model = Model(forward, conv=nn.Conv2d(2, 4, 3), norm=nn.BatchNorm2d(4), head=nn.Linear(4, 3), calls=torch.zeros(()))
    for phase, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.dim():
            tensor.copy_(waves(*tensor.shape, phase=phase) / 2 + name.endswith("running_var"))
    return model


def wide_network():
    """Wide enough for groups and for a rotation."""
    model = Model(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(8, 64), head=nn.Linear(64, 16))
    for phase, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(waves(*tensor.shape, phase=phase).mul(9).sin())
    return model


def self_rounding_network():
    """As PT2E leaves it."""

    def forward(m, ids):
        ops, grid = torch.ops.quantized_decomposed, (0.05, 3, 0, 255, torch.uint8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(m.table(ids), *grid), *grid)
        return nn.functional.linear(x, ops.dequantize_per_tensor(m.whole, 0.01, 0, -128, 127, torch.int8))

    return Model(forward, table=wide_network().table, whole=(waves(16, 64) * 127).to(torch.int8))


def words():
    return torch.tensor([[1, 7, 4]])


def image(batch=2, phase=0.0):
    return waves(batch, 2, 5, 5, phase=phase)


def onednn_wins(tuner, key, set_up):
    return {name: 10.0 if "oneDNN" in name else 100.0 for name in set_up()}


def saved(program, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, path)
    return path


def write_integers(folder):
    source = saved(export(wide_network(), words()), folder / "export.pt2")
    inputs = [((words() + shift) % 8,) for shift in range(8)]
    for name, budget in INTEGERS.items():
        options = {"precision": name, "max_error": budget, "inputs": inputs if name == "int8" else None}
        frostfold.optimize(source, folder / f"{name}.pt2", weights="embedded", **options)
    source = saved(export(self_rounding_network(), words()), folder / "pt2e-export.pt2")
    frostfold.optimize(source, folder / "pt2e.pt2", weights="embedded")


def write(folder):
    source = saved(export(network(), image(), dynamic=[{0: Dim("batch", max=16)}]), folder / "export.pt2")
    frostfold.split(source, folder / "halves")
    with tempfile.TemporaryDirectory() as inputs, patch.object(Tuner, "measure", onednn_wins):
        for phase in range(4):
            save_file({"inputs_0": image(phase=phase)}, Path(inputs, f"{phase}.safetensors"))
        for name, options in VARIANTS.items():
            frostfold.optimize(source, folder / f"{name}.pt2", inputs=inputs, **{"weights": "embedded"} | options)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_integers(Path(sys.argv[1], "integers"))
