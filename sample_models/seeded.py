"""Models that need no download: small architectures with seeded weights."""

import torch
from torch import Tensor, nn
from torch.export import Dim

from sample_models.sample import Builder, Sample, randomize_norms


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.norm2(self.conv2(self.norm1(self.conv1(x)).relu())))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.drop = nn.Dropout(0.1)
        self.layer_scale = nn.Parameter(torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1)
        mixed = (self.drop(weights) @ v).transpose(1, 2).flatten(2)
        out: Tensor = x + self.out(mixed) * self.layer_scale
        return out


class Classifier(nn.Module):
    """A conv stem, then attention over its patches."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 4, stride=4, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.stages = nn.Sequential(*(Residual(width) for _ in range(3)))
        self.blocks = nn.Sequential(*(Attention(width, 4) for _ in range(2)))
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(width, 10))

    def forward(self, image: Tensor) -> Tensor:
        tokens = self.stages(self.stem(image)).flatten(2).transpose(1, 2)
        count, width = tokens.shape[1:]
        positions = (torch.arange(count)[:, None] * 1e-4 ** (torch.arange(width) / width)).sin().to(image.device)
        logits: Tensor = self.head(self.blocks(tokens + positions).mean(1))
        return logits


def demo(batch: int = 2) -> Sample:
    image = torch.randn(batch, 3, 32, 32)
    return Sample(randomize_norms(Classifier()), {"image": image}, {"image": {0: Dim("batch", max=64)}})


SEEDED: dict[str, Builder] = {"demo": demo}
