"""Small seeded models: ordinary ones to put faults in, and touchy ones whose rounding is easy to take for a fault."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.functional import gelu


@dataclass(frozen=True)
class Subject:
    """A model in eval mode. An input that is a mask comes second."""

    module: nn.Module
    example: tuple[Tensor, ...]
    has_mask: bool = False
    #: Real inputs, to verify on in place of made-up ones.
    inputs: list[Tensor] | None = None

    def to(self, dtype: torch.dtype) -> "Subject":
        """Converts the module in place."""
        example = tuple(value.to(dtype) if value.is_floating_point() else value for value in self.example)
        return replace(self, module=self.module.to(dtype), example=example)

    def export(self) -> ExportedProgram:
        return torch.export.export(self.module.eval(), self.example)


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


class Affine(nn.Module):
    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Buffer(scale), nn.Buffer(shift)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class Encoder(nn.Module):
    """Attention written out by hand, with an additive mask. `sharpness` scales the scores."""

    def __init__(self, sharpness: float = 2.0, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.sharpness = sharpness
        self.words, self.head = nn.Embedding(500, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(width, width) for name in ("query", "key", "value", "out", "up", "down")}
                | {"norm": _trained(nn.LayerNorm(width))}
            )
            for _ in range(layers)
        )

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x: Tensor = self.words(ids)
        bias = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        block: Any
        for block in self.blocks:
            q, k, v = (block[name](x).unflatten(-1, (4, -1)).transpose(1, 2) for name in ("query", "key", "value"))
            mixed = (q @ k.mT * self.sharpness + bias).softmax(-1) @ v
            x = block.norm(x + block.out(mixed.transpose(1, 2).flatten(2)))
            x = x + block.down(gelu(block.up(x)))
        logits: Tensor = self.head(x) * 0.3
        return logits


class Experts(nn.Module):
    """Each row goes to the two of eight experts that score highest."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(width, 8), nn.Linear(width, 8 * width)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(2)
        results = self.experts(x).unflatten(-1, (8, -1)).take_along_dim(chosen[..., None], dim=-2)
        mixed: Tensor = (results * scores.softmax(-1)[..., None]).sum(-2)
        return mixed


class Accumulator(nn.Module):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.total = nn.Buffer(torch.zeros(sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.total.mul_(0.9).add_(x).tanh()


def _trained(norm: nn.Module) -> nn.Module:
    """The initial zeros and ones would make a fold exact."""
    with torch.no_grad():
        for name, tensor in norm.state_dict().items():
            if name in ("weight", "running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.normal_(0, 0.3)
    return norm


def _mlp(*tail: nn.Module, outputs: int = 100, rows: int = 16, depth: int = 1, inputs: int = 32) -> Subject:
    layers: list[nn.Module] = []
    for width in (inputs, *[64] * (depth - 1)):
        layers += [linear := nn.Linear(width, 64), _trained(nn.BatchNorm1d(64)), nn.GELU()]
        nn.init.kaiming_normal_(linear.weight)
    return Subject(nn.Sequential(*layers, nn.Linear(64, outputs), *tail).eval(), (torch.randn(rows, inputs),))


def _convnet(*tail: nn.Module, size: int = 16, channels: int = 16) -> Subject:
    layers: list[nn.Module] = []
    for width in (3, channels, channels):
        layers += [conv := nn.Conv2d(width, channels, 3, padding=1), _trained(nn.BatchNorm2d(channels)), nn.ReLU()]
        nn.init.kaiming_normal_(conv.weight)
    return Subject(nn.Sequential(*layers, *tail).eval(), (torch.randn(1, 3, size, size),))


def _encoder(sharpness: float = 2.0) -> Subject:
    ones = torch.ones(2, 12, dtype=torch.long)
    return Subject(Encoder(sharpness).eval(), (ones, ones.clone()), has_mask=True)


def _uncentred() -> Subject:
    """Inputs far from zero, which a normalization brings back."""
    subject = _mlp()
    module = nn.Sequential(Affine(torch.full((32,), 0.3), torch.full((32,), -3.0)), subject.module).eval()
    return Subject(module, (subject.example[0] * 3 + 10,))


def _quantize_each_row(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


def _dynamic_int8(rows: int) -> Subject:
    layers = [layer for _ in range(3) for layer in (Apply(_quantize_each_row), _mlp(outputs=32).module)]
    return Subject(nn.Sequential(*layers).eval(), (torch.randn(rows, 32),))


def _pooled() -> tuple[nn.Module, ...]:
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)


ORDINARY: dict[str, Callable[[], Subject]] = {
    "mlp": _mlp,
    "classifier": lambda: _mlp(nn.LogSoftmax(-1), depth=2),
    "one row": lambda: _mlp(outputs=10, rows=1),
    "boxes and a score": lambda: _mlp(nn.Sigmoid(), Affine(torch.tensor([640.0] * 4 + [1]), torch.zeros(5)), outputs=5),
    "feature map": _convnet,
    "pooled convnet": lambda: _convnet(*_pooled()),
    "encoder": _encoder,
    "state": lambda: _mlp(Accumulator(16, 100)),
}

TOUCHY: dict[str, Callable[[], Subject]] = ORDINARY | {
    "argmax": lambda: _mlp(Apply(lambda x: x.argmax(-1)), rows=1024),
    "top-k": lambda: _mlp(Apply(lambda x: tuple(x.topk(10))), rows=256),
    "sort": lambda: _mlp(Apply(lambda x: x.argsort(-1)), rows=256),
    "threshold": lambda: _convnet(nn.Conv2d(16, 4, 1), Apply(lambda x: x.sigmoid() > 0.5), size=96),
    "selection": lambda: _mlp(Apply(lambda x: x[x > 0.5]), rows=256),
    "uint8 image": lambda: _convnet(nn.Conv2d(16, 3, 1), Apply(lambda x: (x.sigmoid() * 255).round().byte()), size=96),
    "fake quantization": lambda: _mlp(Apply(lambda x: (x * 20).round() / 20), nn.Linear(100, 10), rows=512),
    "dynamic int8": lambda: _dynamic_int8(rows=256),
    "dynamic int8, one row": lambda: _dynamic_int8(rows=1),
    "experts": lambda: _mlp(Experts(32), outputs=32, rows=256),
    "sharp softmax": lambda: _mlp(Apply(lambda x: (x * 30).softmax(-1)), rows=64),
    "sharp attention": lambda: _encoder(sharpness=20.0),
    "deep": lambda: _mlp(depth=12),
    "long sums": lambda: _mlp(inputs=8192),
    "one number": lambda: _mlp(Apply(torch.mean), depth=2),
    "near a pole": lambda: _mlp(Apply(lambda x: 1 / x), rows=64),
    "dead units": lambda: _mlp(Affine(torch.full((100,), 3.0), torch.full((100,), -4.0)), nn.GELU(), rows=64),
    "large offset": lambda: _mlp(Affine(torch.full((100,), 0.7), torch.randn(100) * 300)),
    "uncentred inputs": _uncentred,
}
