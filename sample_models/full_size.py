"""Well-known architectures at full size, with seeded weights, for machines without a network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sample_models.hub import Adapter
from sample_models.sample import Builder, Sample, randomize_norms


def _heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1, 64).transpose(1, 2)


class EncoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(_heads(self.query(x)), _heads(self.key(x)), _heads(self.value(x)))
        x = self.norms[0](x + self.out(mixed.transpose(1, 2).flatten(2)))
        result: Tensor = self.norms[1](x + self.feed(x))
        return result


class DecoderBlock(nn.Module):
    def __init__(self, width: int, shared_width: int, hidden: int) -> None:
        super().__init__()
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, shared_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        rates = 1e-4 ** (torch.arange(32, device=x.device) / 32)
        angles = (torch.arange(x.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        q, k, v = (_heads(layer(self.norms[0](x))) for layer in (self.query, self.key, self.value))
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return torch.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))


def _conv(inputs: int, outputs: int, extent: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, extent, stride, extent // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            _conv(inputs, width, 1), nn.ReLU(), _conv(width, width, 3, stride), nn.ReLU(), _conv(width, 4 * width, 1)
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _conv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


class UNet(nn.Module):
    """One level, with the coarser ones inside it."""

    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()
        self.down = _two_convs(inputs, width)
        coarser = UNet(width, 2 * width, levels - 1) if levels > 1 else _two_convs(width, 2 * width)
        self.inner = nn.Sequential(nn.MaxPool2d(2), coarser, nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.up = _two_convs(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        result: Tensor = self.up(torch.cat([skip, self.inner(skip)], 1))
        return result


def _two_convs(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_conv(inputs, outputs, 3), nn.ReLU(), _conv(outputs, outputs, 3), nn.ReLU())


def unet(batch: int = 1) -> Sample:
    model = nn.Sequential(UNet(3, 32, levels=4), nn.Conv2d(32, 2, 1))
    return Sample(randomize_norms(model), {"input": torch.randn(batch, 3, 256, 256)})


def bert(batch: int = 1, length: int = 128) -> Sample:
    model = nn.Sequential(nn.Embedding(30522, 768), nn.LayerNorm(768), *(EncoderBlock(768) for _ in range(12)))
    return Sample(randomize_norms(model), {"input": torch.randint(30522, (batch, length))})


def decoder(batch: int = 1, length: int = 16) -> Sample:
    words, head = nn.Embedding(49152, 576), nn.Linear(576, 49152, bias=False)
    head.weight = words.weight
    model = nn.Sequential(words, *(DecoderBlock(576, 192, 1536) for _ in range(30)), nn.RMSNorm(576), head)
    return Sample(model, {"input": torch.randint(49152, (batch, length))})


def resnet(batch: int = 1) -> Sample:
    model, channels = nn.Sequential(_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            model.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)])
    return Sample(randomize_norms(model), {"input": torch.randn(batch, 3, 224, 224)})


def dora(batch: int = 1, layers: int = 64) -> Sample:
    """Over a billion parameters, nearly all of them in the constant graph."""
    blocks = ((Adapter(nn.Linear(4096, 4096), dora=True, rank=64), nn.GELU()) for _ in range(layers))
    return Sample(nn.Sequential(*(part for block in blocks for part in block)), {"input": torch.randn(batch, 4096)})


FULL_SIZE: dict[str, Builder] = {
    "seeded-bert": bert,
    "seeded-decoder": decoder,
    "seeded-resnet": resnet,
    "seeded-unet": unet,
    "seeded-dora": dora,
}
