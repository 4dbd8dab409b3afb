"""How the input of a marked layer may be rounded. The engine does it in its kernels, and this does the same in torch.

Scales come from the input itself on each call, so nothing is clipped and nothing needs calibration. A linear layer or
a pointwise conv has one for each token or pixel. Any other conv has one for each image.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph import marks
from frostfold.graph.nodes import aten, operand, shape
from frostfold.graph.quantized import hadamard, read_quantized

#: An input in int8 spans this many steps. One more fits 8 bits, which leaves room for zero to be a level.
INT8_STEPS = 254
#: Two rows of int16 no longer than this have a dot product that fits 32 bits, with room left for their rounding.
LONGEST_ROW = 46_000
LARGEST_INT16 = 32_767
#: The ops whose mark means something.
LAYERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


def mark_input(layer: Node, dtype: torch.dtype) -> None:
    """Lets `load` round the layer's input to int8 or int16."""
    marks.LOW_PRECISION.set(layer, {"input": str(dtype).removeprefix("torch.")})


def mark_grid(layer: Node, step: float) -> None:
    """Tells `load` that the program itself has rounded the layer's input to 256 multiples of `step`."""
    marks.LOW_PRECISION.set(layer, {"grid": step})


def input_grid(layer: Node) -> float | None:
    step = (marks.LOW_PRECISION.get(layer) or {}).get("grid")
    return step if isinstance(step, float) and 1e-30 < step < 1e30 else None


def needs_format_2(layer: Node) -> bool:
    """Whether it has a mark that the readers of format 1 do not know."""
    return not {"input", "grid"}.isdisjoint(marks.LOW_PRECISION.get(layer) or {})


def input_dtype(layer: Node) -> torch.dtype | None:
    """What the layer's input may be rounded to. Format 1 marked an int8 layer with its levels."""
    mark = marks.LOW_PRECISION.get(layer) or {}
    name = "int8" if "zero" in mark else str(mark.get("input"))
    return {"int8": torch.int8, "int16": torch.int16}.get(name)


def with_rounded_input(layer: Node, stored: Collection[Node]) -> Callable[..., Tensor] | None:
    """The layer's op, which first rounds its input as the mark allows. None if it allows nothing.

    `stored` has the weights that no call changes.
    """
    dtype = input_dtype(layer)
    if dtype is None or layer.target not in LAYERS:
        return None
    op: Any = layer.target
    weight = operand(layer, 1)
    parts, kernel = read_quantized(weight, stored), shape(weight)[2:]
    rotation = shape(parts.rotation)[0] if parts and parts.rotation else 1

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        batch = x[None] if x.dim() == len(kernel) + 1 else x
        result: Tensor = op(rounded_input(batch, dtype, kernel, rotation).view_as(x), *args, **kwargs)
        return result

    return run


def rounded_input(x: Tensor, dtype: torch.dtype, kernel: Sequence[int] = (), rotation: int = 1) -> Tensor:
    """What the layer sees in place of `x`. `kernel` is empty for a linear layer.

    An input that is not finite stays as it is, since the engine leaves such a call to torch.
    """
    if not x.numel() or not math.isfinite(x.sum()):
        return x
    rows, taps = (x.movedim(1, -1) if kernel else x).float(), math.prod(kernel)
    sharing = tuple(range(1, rows.dim())) if taps > 1 else (-1,)
    rows = _rotated(rows, rotation)
    rows = _in_int8(rows, sharing) if dtype == torch.int8 else _in_int16(rows, sharing, taps)
    rows = _rotated(rows, rotation)
    return torch.empty_like(x).copy_(rows.movedim(-1, 1) if kernel else rows)


def _rotated(rows: Tensor, width: int) -> Tensor:
    return rows if width == 1 else (rows.unflatten(-1, (-1, width)) @ hadamard(width)).flatten(-2)


def _in_int8(rows: Tensor, sharing: tuple[int, ...]) -> Tensor:
    low, high = rows.amin(sharing, True).clamp(max=0), rows.amax(sharing, True).clamp(min=0)
    step = ((high - low) / INT8_STEPS).clamp_min(torch.finfo().tiny)
    return (rows / step).round() * step


def _in_int16(rows: Tensor, sharing: tuple[int, ...], taps: int) -> Tensor:
    longest = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64).amax(sharing, True).float()
    step = torch.maximum(longest * (math.sqrt(taps) / LONGEST_ROW), rows.abs().amax(sharing, True) / LARGEST_INT16)
    step = step.clamp_min(torch.finfo().tiny)
    return (rows / step).round() * step
