"""Random programs: a list of steps, each of which reads earlier values, and may alias or overwrite them."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Model


class Weights:
    """Hands out the model's weights, and now and then one that it has handed out before."""

    def __init__(self, chance):
        self.chance, self.members = chance, {}

    def __call__(self, *sizes, dtype=torch.float32, scale=1.0):
        alike = [name for name, value in self.members.items() if (value.shape, value.dtype) == (sizes, dtype)]
        if alike and self.chance.random() < 0.25:
            name = self.chance.choice(alike)
        else:
            name = f"w{len(self.members)}"
            value = (torch.randn(sizes) * scale).to(dtype)
            self.members[name] = nn.Parameter(value) if self.chance.random() < 0.5 else value
        return lambda m: getattr(m, name)

    def state(self, *sizes, dtype):
        name = f"state{len(self.members)}"
        self.members[name] = torch.randn(sizes).to(dtype)
        return lambda m: getattr(m, name)


STEPS = []


def step(weight):
    """A step is made from two example values, and is then a function of the model and those values."""
    return lambda make: STEPS.extend([make] * weight)


def broadcastable(c, x):
    """Sizes that never span the first dimension, which may be dynamic."""
    axis = c.randrange(x.dim())
    sizes = [size if dim and (dim == axis or c.random() < 0.1) else 1 for dim, size in enumerate(x.shape)]
    return sizes[c.randrange(x.dim() + 1) :] if c.random() < 0.6 else sizes


@step(6)
def linear(c, w, x, y):
    width, features = x.shape[-1], c.choice([x.shape[-1], 2, 4])
    weight, bias = w(features, width, dtype=x.dtype, scale=0.5), w(features, dtype=x.dtype)
    return c.choice(
        [
            lambda m, x, y: F.linear(x, weight(m), bias(m)),
            lambda m, x, y: F.linear(x, weight(m)),
            lambda m, x, y: x @ weight(m).t(),
            lambda m, x, y: torch.addmm(bias(m), x.reshape(-1, width), weight(m).T, alpha=2).view(
                *x.shape[:-1], features
            ),
        ]
    )


@step(6)
def convolution(c, w, x, y):
    channels, dims, transposed = x.shape[1], x.dim() - 2, c.random() < 0.2
    groups, extent, outputs = c.choice([1, 1, 2]), c.choice([1, 1, 2, 3]), c.choice([channels, 4])
    sizes = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    weight, bias = (
        w(*sizes, *[extent] * dims, dtype=x.dtype, scale=0.3),
        c.choice([w(outputs, dtype=x.dtype), lambda m: None]),
    )
    options = {"padding": c.choice([0, extent // 2]), "stride": c.choice([1, 1, 2]), "groups": groups}
    op = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    return lambda m, x, y: op(x, weight(m), bias(m), **options)


@step(8)
def with_constant(c, w, x, y):
    tensor = w(*broadcastable(c, x), dtype=c.choice([x.dtype] * 4 + [torch.float64, torch.float32]))
    number, alpha = c.choice([0, 1, 1.0, -1, 0.5, 2]), c.choice([1, 1, 2, -0.5])
    k = c.choice([tensor, tensor, lambda m: tensor(m).sin(), lambda m: number])
    return c.choice(
        [
            lambda m, x, y: x * k(m),
            lambda m, x, y: k(m) * x,
            lambda m, x, y: torch.add(x, k(m), alpha=alpha),
            lambda m, x, y: torch.sub(tensor(m), x, alpha=alpha),
            lambda m, x, y: k(m) - x,
            lambda m, x, y: x / (abs(k(m)) + 1),
            lambda m, x, y: -x,
        ]
    )


@step(4)
def norm(c, w, x, y):
    mean, spread, gain = (w(x.shape[1], dtype=x.dtype) for _ in range(3))
    scale, shift = (w(x.shape[-1], dtype=x.dtype) for _ in range(2))
    return c.choice(
        [
            lambda m, x, y: F.batch_norm(x, mean(m).detach(), spread(m).detach().abs() + 0.5, gain(m), mean(m)),
            lambda m, x, y: F.batch_norm(x, mean(m).detach(), spread(m).detach().exp()),
            lambda m, x, y: F.layer_norm(x, x.shape[-1:], scale(m), shift(m), eps=0.5),
            lambda m, x, y: x * (x.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt() * scale(m),
            lambda m, x, y: F.group_norm(x, 1, gain(m), mean(m), eps=0.5),
        ]
    )


@step(6)
def combination(c, w, x, y):
    return c.choice(
        [
            lambda m, x, y: x + y,
            lambda m, x, y: x + y,
            lambda m, x, y: torch.sub(x, y, alpha=2),
            lambda m, x, y: x * y.tanh(),
            lambda m, x, y: torch.cat([x, y], -1),
            lambda m, x, y: (x @ y.mT * 0.1).softmax(-1) @ y,
        ]
    )


@step(4)
def activation(c, w, x, y):
    op = c.choice([F.relu, F.gelu, F.silu, F.relu6, torch.tanh, F.hardswish, F.leaky_relu, F.hardsigmoid])
    return c.choice(
        [
            lambda m, x, y: op(x),
            lambda m, x, y: op(x),
            lambda m, x, y: x * x.sigmoid(),
            lambda m, x, y: 0.5 * x * (1 + (x / math.sqrt(2)).erf()),
            lambda m, x, y: x.softmax(-1),
        ]
    )


@step(10)
def view(c, w, x, y):
    dim, other = c.randrange(1, x.dim()), c.randrange(1, x.dim())
    index = c.choice([0, -1])
    return c.choice(
        [
            lambda m, x, y: x.transpose(dim, other),
            lambda m, x, y: x.movedim(1, -1),
            lambda m, x, y: x.flatten(min(dim, other), max(dim, other)),
            lambda m, x, y: x.view(x.shape[0], -1),
            lambda m, x, y: x.reshape(x.shape[0], 2, -1),
            lambda m, x, y: x.unflatten(dim, (-1, 2)),
            lambda m, x, y: x.unsqueeze(dim),
            lambda m, x, y: x.squeeze(dim),
            lambda m, x, y: x.select(dim, index),
            lambda m, x, y: x.narrow(dim, 1, 1),
            lambda m, x, y: x[..., ::2],
            lambda m, x, y: x.chunk(2, dim)[index],
            lambda m, x, y: x.contiguous(),
            lambda m, x, y: x.clone(),
            lambda m, x, y: x.clone(memory_format=torch.channels_last),
            lambda m, x, y: F.dropout(x, 0.5, False),
            lambda m, x, y: x.detach(),
            lambda m, x, y: x.float(),
            lambda m, x, y: x.double(),
            lambda m, x, y: x.type_as(y),
        ]
    )


@step(3)
def spatial(c, w, x, y):
    padding = c.choice([(1, 1), (1, 1, 1, 1), (0, 1, 0, 1), (0, 0)])
    return c.choice(
        [
            lambda m, x, y: F.pad(x, padding),
            lambda m, x, y: F.pad(x, padding),
            lambda m, x, y: F.max_pool2d(x, 2),
            lambda m, x, y: F.interpolate(x, scale_factor=2),
            lambda m, x, y: F.pixel_shuffle(x, 2),
            lambda m, x, y: x.roll(1, -1),
            lambda m, x, y: x.mean(-1, keepdim=True),
        ]
    )


@step(5)
def write(c, w, x, y):
    k, memory = w(*broadcastable(c, x), dtype=x.dtype), w.state(*x.shape[1:], dtype=x.dtype)

    def assign(m, x, y):
        x[:, 0] = 0.5
        return y

    return c.choice(
        [
            lambda m, x, y: x.relu_(),
            lambda m, x, y: x.mul_(k(m).detach()),
            lambda m, x, y: x.add_(y.sin()),
            lambda m, x, y: (x.tanh_(), y)[1],
            lambda m, x, y: x + memory(m).mul_(0.5).add_(x.mean(0).detach()),
            lambda m, x, y: memory(m).exp().add_(x[0]) * x,
            assign,
        ]
    )


@step(2)
def constant_or_noise(c, w, x, y):
    k = w(3, *x.shape[1:], dtype=x.dtype)
    return c.choice(
        [
            lambda m, x, y: k(m).cos(),
            lambda m, x, y: k(m).detach().clone(),
            lambda m, x, y: x + torch.arange(x.shape[-1]),
            lambda m, x, y: x + torch.ones_like(x),
            lambda m, x, y: x + torch.rand_like(x),
        ]
    )


def random_program(seed, extent=4, makers=STEPS):
    """A model and its example input, whose first dimension is the batch and whose others have this extent."""
    c = random.Random(seed)
    torch.manual_seed(seed)
    example = torch.randn(3, *[extent] * c.randint(1, 3))
    weights, steps, values = Weights(c), [], [example.clone()]
    wanted = c.randint(2, 14)
    for _ in range(wanted * 4):
        first = max(len(values) - 1 - int(c.expovariate(1.2)), 0)
        second = c.choice([index for index, value in enumerate(values) if value.shape == values[first].shape])
        try:
            run = c.choice(makers)(c, weights, values[first], values[second])
            with torch.no_grad():
                result = run(Model(None, **weights.members), values[first], values[second])
        except (RuntimeError, ValueError, IndexError, AttributeError, NotImplementedError):
            continue
        if 2 <= result.dim() <= 5 and 0 < result.numel() < 3000 * (extent / 4) ** 3:
            steps.append((run, first, second))
            values.append(result)
        if len(steps) == wanted:
            break
    returned = [len(values) - 1, *c.sample(range(len(values)), c.choice([0, 0, 1, min(2, len(values))]))]

    def body(m, x):
        values = [x]
        for run, first, second in steps:
            values.append(run(m, values[first], values[second]))
        return [values[index] for index in returned]

    return Model(body, **weights.members), example
