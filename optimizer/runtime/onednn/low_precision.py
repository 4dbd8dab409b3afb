"""Low-precision layers as this processor runs them. Each is called like oneDNN's fp32 op, and holds its own weight."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from frostfold.graph.levels import TOP, Levels, step_for
from frostfold.runtime.onednn.kernels import PLAIN, has_onednn, mkldnn, pack_conv, pack_linear

onednn: Any = torch.ops.onednn

# Adding this rounds an fp32 value to an integer, and leaves that integer in its lowest byte.
_ROUNDER = 1.5 * 2**23
# An input this many times wider than any in calibration may be one outlier, beside which all else would round to zero.
_MOST_STRETCH = 2.0
_SMALLEST_STEP = 1e-30

Kernel = Callable[..., Tensor]


@dataclass(frozen=True)
class Shapes:
    """What a weight is packed for. `conv` has oneDNN's arguments, and is empty for a linear layer."""

    input: tuple[int, ...]
    conv: tuple[Any, ...]
    is_dynamic: bool

    @property
    def op(self) -> Any:
        return (mkldnn._convolution_pointwise if self.conv else mkldnn._linear_pointwise).default

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])


def is_native(dtype: torch.dtype) -> bool:
    """Whether oneDNN has fast and correct kernels for this dtype here."""
    return has_onednn(torch.float32) and _sums_int8_exactly() if dtype == torch.int8 else has_onednn(dtype)


@cache
def _sums_int8_exactly() -> bool:
    """Without VNNI, pairs of products saturate in 16 bits. Trying it also sees a limit set by ONEDNN_MAX_CPU_ISA."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    size, scales = 64, torch.ones(64, dtype=torch.float32)
    kernel = Int8(torch.full((size, size), 127, dtype=torch.int8), scales, Levels(0), Shapes((size, size), (), False))
    result = kernel.product(torch.full((size, size), TOP, dtype=torch.uint8), 1.0, None, *PLAIN)
    return bool((result == size * 127 * TOP).all())


def made(make: Callable[[], Kernel], *, at_each_call: bool) -> Kernel:
    """A kernel that is made anew for each call keeps no packed weight in memory."""
    return (lambda *args: make()(*args)) if at_each_call else make()


def floating(weight: Tensor, shapes: Shapes, *, packs: bool = True) -> Kernel:
    """Computes in the weight's dtype, and gives its result in the input's."""
    op, dtype = shapes.op._op, weight.dtype
    packed = weight.contiguous()
    if packs and shapes.conv:
        packed = pack_conv(packed, shapes.conv, shapes.input)
    elif packs:
        packed = pack_linear(packed, shapes.rows, shapes.is_dynamic)

    def run(x: Tensor, _: Any, bias: Tensor | None, *rest: Any) -> Tensor:
        result: Tensor = op(x.to(dtype), packed, bias if bias is None else bias.to(dtype), *rest)
        return result.to(x.dtype)

    return run


def int8(weight: Tensor, scales: Tensor, levels: Levels, shapes: Shapes) -> Kernel:
    """`scales` has the weight's rank. Where the processor lacks int8, the layer runs in fp32."""
    if not is_native(torch.int8):
        return floating(weight * scales, shapes)
    kernel = Int8(weight, scales, levels, shapes)
    return kernel.per_tensor if levels.step else kernel.per_token


class Int8:
    """A layer with a packed int8 weight, which quantizes its fp32 input on each call."""

    def __init__(self, weight: Tensor, scales: Tensor, levels: Levels, shapes: Shapes) -> None:
        self._weight, self._scales, self._levels, self._shapes = weight, scales, levels, shapes
        self._rounder = torch.tensor(_ROUNDER + levels.zero, dtype=torch.float32)
        self._below_to_above = torch.tensor((levels.zero - TOP) / max(levels.zero, 1), dtype=torch.float32)
        flat, weight = scales.flatten().contiguous(), weight.contiguous()
        if shapes.conv:
            padding, stride, dilation, groups = shapes.conv
            self._geometry: tuple[Any, ...] = (stride, padding, dilation, groups)
            packed = onednn.qconv_prepack(weight, flat, 1.0, levels.zero, *self._geometry, list(shapes.input))
            self._op = onednn.qconv_pointwise.default._op
        else:
            self._geometry = ()
            packed = onednn.qlinear_prepack(weight, None if shapes.is_dynamic else [shapes.rows, shapes.input[-1]])
            self._op = onednn.qlinear_pointwise.default._op
        self._operands = (levels.zero, packed, flat, torch.zeros(len(flat), dtype=torch.int64))

    def product(self, levels: Tensor, step: float, bias: Tensor | None, *epilogue: Any) -> Tensor:
        name, scalars, algorithm = epilogue
        scalars = [scalar for scalar in scalars if scalar is not None]
        result: Tensor = self._op(
            levels, step, *self._operands, bias, *self._geometry, 1.0, 0, torch.float32, name, scalars, algorithm
        )
        return result

    def per_token(self, x: Tensor, _: Any, bias: Tensor, *plain: Any) -> Tensor:
        """Nothing is clipped. A row that is not finite has no finite extent, and so no finite result."""
        if x.dtype != torch.float32 or not x.numel():
            return self._unquantized(x, bias, PLAIN)
        above = TOP - self._levels.zero
        extent = torch.maximum(x.amax(-1, True), x.amin(-1, True).mul_(self._below_to_above))
        shares = x / extent
        torch.add(self._rounder, shares, alpha=above, out=shares)
        result = self.product(_lowest_bytes(shares), 1 / above, None, *PLAIN)
        return torch.addcmul(bias, result, extent, out=result)

    def per_tensor(self, x: Tensor, _: Any, bias: Tensor, *rest: Any) -> Tensor:
        """Takes the finest step that covers the input. Within the calibrated range it is at most `levels.step`."""
        levels, epilogue = self._levels, rest[-len(PLAIN) :]
        if x.dtype != torch.float32 or not x.numel():
            return self._unquantized(x, bias, epilogue)
        low, high = (x.permute(0, 2, 3, 1) if self._geometry else x).aminmax()
        needed = step_for(float(low), float(high), levels.zero)
        if not _SMALLEST_STEP < needed <= _MOST_STRETCH * levels.widest:  # also true if the input holds a NaN
            return self._unquantized(x, bias, epilogue)
        step = min(needed, levels.step) if needed <= levels.widest else needed
        rounded = torch.add(self._rounder, x, alpha=1 / step)
        if step < needed:
            rounded.clamp_(_ROUNDER, _ROUNDER + TOP)
        return self.product(_lowest_bytes(rounded), step, bias, *epilogue)

    def _unquantized(self, x: Tensor, bias: Tensor, epilogue: tuple[Any, ...]) -> Tensor:
        if x.dtype != torch.float32:
            raise RuntimeError(f"This layer takes torch.float32, not {x.dtype}.")
        result: Tensor = self._shapes.op(x, self._weight * self._scales, bias, *self._shapes.conv, *epilogue)
        return result


def _lowest_bytes(rounded: Tensor) -> Tensor:
    """Four times as fast as casting from fp32."""
    return rounded.view(torch.int32).to(torch.uint8)
