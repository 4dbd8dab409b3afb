"""Writes one small file of each stored format: `python -m tests.stored_files FOLDER`.

`tests/files/released/` holds archives of such folders, which later releases must open. So the model must not change.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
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


def image(batch=2, phase=0.0):
    return waves(batch, 2, 5, 5, phase=phase)


def onednn_wins(tuner, key, set_up):
    return {name: 10.0 if "oneDNN" in name else 100.0 for name in set_up()}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    program, source = export(network(), image(), dynamic=[{0: Dim("batch", max=16)}]), folder / "export.pt2"
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, source)
    frostfold.split(source, folder / "halves")
    with tempfile.TemporaryDirectory() as inputs, patch.object(Tuner, "measure", onednn_wins):
        for phase in range(4):
            save_file({"inputs_0": image(phase=phase)}, Path(inputs, f"{phase}.safetensors"))
        for name, options in VARIANTS.items():
            frostfold.optimize(source, folder / f"{name}.pt2", inputs=inputs, **{"weights": "embedded"} | options)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
