"""What every sample model provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram


@dataclass(frozen=True)
class Sample:
    """A model in eval mode, with example inputs by keyword."""

    module: nn.Module
    inputs: dict[str, Any]
    dynamic_shapes: dict[str, Any] | None = None
    #: What a dynamic model is exported with, if not `inputs`.
    example: dict[str, Any] | None = None

    def export(self) -> ExportedProgram:
        example = self.example or self.inputs
        return torch.export.export(self.module.eval(), (), example, dynamic_shapes=self.dynamic_shapes)


Builder = Callable[..., Sample]


def randomize_norms(module: nn.Module) -> nn.Module:
    """Give norm layers trained-looking values: the initial zeros and ones would hide a wrong fold."""
    with torch.no_grad():
        for norm in module.modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
                norm.running_mean.normal_(0, 0.1)
                norm.running_var.uniform_(0.5, 1.5)
            if isinstance(norm, (nn.BatchNorm2d, nn.LayerNorm)) and norm.weight is not None and norm.bias is not None:
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(0, 0.1)
    return module
