"""More steps for random programs: ops that the engine has kernels for, and that no rewrite looks at."""

import math

import torch
import torch.nn.functional as F


def reduction(c, w, x, y):
    dims, keepdim = c.sample(range(1, x.dim()), c.randint(1, x.dim() - 1)), c.random() < 0.6
    return c.choice(
        [
            lambda m, x, y: x.sum(dims, keepdim),
            lambda m, x, y: x.amax(dims, keepdim),
            lambda m, x, y: y - x.amin(dims, True),
            lambda m, x, y: x + y.mean(0),
            lambda m, x, y: x / (torch.linalg.vector_norm(y, 2, dims, True) + 1),
            lambda m, x, y: x.softmax(dims[0]),
            lambda m, x, y: x.log_softmax(dims[0]),
            lambda m, x, y: F.rms_norm(x, x.shape[dims[0] :], eps=0.5),
            lambda m, x, y: F.group_norm(x, 2, eps=0.5),
        ]
    )


def flags(c, w, x, y):
    level = c.uniform(-0.5, 0.5)
    return c.choice(
        [
            lambda m, x, y: torch.where(x > level, y, 2.0),
            lambda m, x, y: x.masked_fill(~(y[:, :1] < level), -1),
            lambda m, x, y: x * ((x > level) | (y < level)),
            lambda m, x, y: x * (y - level).relu().bool(),
            lambda m, x, y: torch.maximum(x, y[:1]).clamp(max=level + 1),
        ]
    )


def movement(c, w, x, y):
    dim, order = c.randrange(1, x.dim()), c.sample(range(1, x.dim()), x.dim() - 1)
    index = torch.tensor([c.randrange(x.shape[dim]) for _ in range(c.randint(1, 5))])
    mode, margins = c.choice(["reflect", "replicate", "circular"]), [c.randint(0, 2) for _ in range(2 * x.dim() - 4)]
    return c.choice(
        [
            lambda m, x, y: x.permute(0, *order),
            lambda m, x, y: torch.cat([x, y.narrow(dim, 0, 1), x], dim),
            lambda m, x, y: torch.stack([x, y], dim),
            lambda m, x, y: x.index_select(dim, index),
            lambda m, x, y: F.pad(x, margins, mode),
            lambda m, x, y: x.roll(2, dim),
            lambda m, x, y: x.repeat(1, *order),
            lambda m, x, y: x.narrow(dim, 0, 1).expand_as(y) * 1,
            lambda m, x, y: x.unbind(dim)[-1],
            lambda m, x, y: x.split(3, dim)[-1],
            lambda m, x, y: F.glu(x, dim),
        ]
    )


def window(c, w, x, y):
    dims, extent, stride, ceil_mode = x.dim() - 2, c.randint(2, 3), c.randint(1, 2), c.random() < 0.3
    padding, channels = c.randint(0, 1), x.shape[1]
    filters = w(channels, 1, *[extent] * dims, dtype=x.dtype, scale=0.3)
    linear = ["linear", "bilinear", "trilinear"][dims - 1]
    return c.choice(
        [
            lambda m, x, y: getattr(F, f"max_pool{dims}d")(x, extent, stride, padding, ceil_mode=ceil_mode),
            lambda m, x, y: getattr(F, f"avg_pool{dims}d")(x, extent, stride, padding, ceil_mode, False),
            lambda m, x, y: getattr(F, f"adaptive_avg_pool{dims}d")(x, stride),
            lambda m, x, y: getattr(F, f"conv{dims}d")(x, filters(m), None, stride, padding, groups=channels),
            lambda m, x, y: F.interpolate(x, scale_factor=1.5, mode=linear, align_corners=bool(padding)),
        ]
    )


def attention(c, w, x, y):
    bias = w(x.shape[-2], x.shape[-2], dtype=x.dtype)
    return c.choice(
        [
            lambda m, x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y),
            lambda m, x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), x, is_causal=True),
            lambda m, x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, bias(m) > 0),
            lambda m, x, y: F.scaled_dot_product_attention(x[..., :1, :].tanh(), y.tanh(), y, bias(m)[:1].detach()),
            lambda m, x, y: x.mT @ y.tanh() / math.sqrt(x.shape[-1]),
        ]
    )


KERNEL_STEPS = [reduction, flags, movement, movement, window, attention]
