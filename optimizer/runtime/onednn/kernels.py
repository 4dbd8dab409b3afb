"""oneDNN's ops, and the packing of their weights."""

import math
from typing import Any

import torch
from torch import Tensor

mkldnn: Any = torch.ops.mkldnn
mkl: Any = torch.ops.mkl

#: The arguments for no epilogue. An empty list of scalars cannot be saved.
PLAIN = ("none", [None], "")

MKL_PACKED = "MKL packed"


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN computes in this float on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(mkldnn._is_mkldnn_bf16_supported())
    return bool(mkldnn._is_mkldnn_fp16_supported()) if dtype == torch.float16 else dtype == torch.float32


def pack_conv(weight: Tensor, arguments: tuple[Any, ...], input_sizes: tuple[int, ...]) -> Tensor:
    is_transposed = len(arguments) == 5
    reorder = mkldnn._reorder_convolution_transpose_weight if is_transposed else mkldnn._reorder_convolution_weight
    packed: Tensor = reorder(weight, *arguments, list(input_sizes))
    return packed


def pack_linear(weight: Tensor, rows: int, is_dynamic: bool) -> Tensor:
    # For a row or two oneDNN would leave the weight unblocked, which streams from memory at half the speed.
    packed: Tensor = mkldnn._reorder_linear_weight(weight, None if is_dynamic else max(rows, 16))
    return packed


def pack_for_mkl(weight: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """MKL's op also wants the original weight, but at the packed number of rows it reads only its shape."""
    return mkl._mkl_reorder_linear_weight(weight.contiguous(), rows), weight.new_full((), math.nan).expand(weight.shape)
