"""oneDNN's ops, and the packing of their weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

mkldnn: Any = torch.ops.mkldnn


class Activation(NamedTuple):
    """The last three arguments of a kernel."""

    name: str | None
    #: An empty list cannot be saved, so `[None]` stands for it.
    scalars: list[float | None]
    algorithm: str | None


PLAIN = Activation("none", [None], "")


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN computes in this float on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(mkldnn._is_mkldnn_bf16_supported())
    return bool(mkldnn._is_mkldnn_fp16_supported()) if dtype == torch.float16 else dtype == torch.float32


def pack_conv(weight: Tensor, arguments: tuple[Any, ...], input_sizes: tuple[int, ...]) -> Tensor:
    packed: Tensor = mkldnn._reorder_convolution_weight(weight, *arguments, list(input_sizes))
    return packed


def pack_linear(weight: Tensor, rows: int, is_dynamic: bool) -> Tensor:
    # For a row or two oneDNN would leave the weight unblocked, which streams from memory at half the speed.
    packed: Tensor = mkldnn._reorder_linear_weight(weight, None if is_dynamic else max(rows, 16))
    return packed
