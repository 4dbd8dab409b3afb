"""The kernels that can compute a layer, set up on made-up data so that they can be timed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostfold.common.sizes import MIB
from frostfold.graph.geometry import Geometry
from frostfold.graph.tensors import channels_last

mkldnn: Any = torch.ops.mkldnn
mkl: Any = torch.ops.mkl
aten: Any = torch.ops.aten

#: The arguments for no epilogue. An empty list of scalars cannot be saved.
PLAIN = ("none", [None], "")

ATEN = "ATen"
ONEDNN, ONEDNN_TRANSPOSED, ONEDNN_PACKED = "oneDNN", "oneDNN transposed", "oneDNN packed"
MKL_PACKED = "MKL packed"
AS_PRODUCT, AS_PRODUCT_PACKED = "oneDNN product", "oneDNN product packed"

# In a network a layer's weights have left the inner caches by the next call, so each kernel cycles through copies.
# These are the bytes to cover, and the most copies to do it with.
_FROM_OUTER_CACHE, _FROM_MEMORY = (4 * MIB, 4), (32 * MIB, 24)
_LARGEST_TIMED = 1 << 24  # elements

#: Makes a kernel from a weight, doing first whatever is done only once.
Candidate = Callable[[Tensor], Callable[[], Any]]


@dataclass(frozen=True)
class Problem:
    """A linear layer has an input of two dimensions here, and a 1d conv is a 2d conv of height one."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    geometry: Geometry
    is_dynamic: bool
    #: Whether a linear layer's weight is stored with its input features outermost.
    is_transposed: bool = False
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        def crossed(sizes: tuple[int, ...]) -> str:
            return "x".join(map(str, sizes))

        if len(self.weight) == 2:
            narrow = "" if self.dtype == torch.float32 else f" in {str(self.dtype).removeprefix('torch.')}"
            return f"linear {crossed(self.input)} -> {self.weight[0]}{narrow}"
        geometry = self.geometry
        extras = f" /{geometry.stride[-1]}" * (geometry.stride[-1] > 1) + f" g{geometry.groups}" * (geometry.groups > 1)
        return f"{'deconv' if geometry.transposed else 'conv'} {crossed(self.input)} * {crossed(self.weight)}{extras}"

    @property
    def is_product(self) -> bool:
        """Whether the conv is a matrix product over the positions that its stride visits."""
        geometry = self.geometry
        spreads = max(*self.weight[2:], geometry.groups) > 1
        return not (spreads or geometry.transposed or any(geometry.padding or ()))

    @property
    def part(self) -> "Problem":
        """What to time. Each kernel needs a copy of the weight, so a wide layer is cut to some of its channels."""
        if len(self.weight) > 2 or math.prod(self.weight) <= _LARGEST_TIMED:
            return self
        return replace(self, weight=(max(_LARGEST_TIMED // self.weight[1] // 64, 1) * 64, self.weight[1]))

    def from_part(self, timings: dict[str, float] | None) -> dict[str, float]:
        return {name: round(time * self.weight[0] / self.part.weight[0], 1) for name, time in (timings or {}).items()}

    @property
    def multiplications(self) -> int:
        positions = math.prod(self.input) // self.input[1] // math.prod(self.geometry.stride)
        return positions * math.prod(self.weight)


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN computes in this float on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(mkldnn._is_mkldnn_bf16_supported())
    return bool(mkldnn._is_mkldnn_fp16_supported()) if dtype == torch.float16 else dtype == torch.float32


def conv_arguments(geometry: Geometry) -> tuple[Any, ...]:
    """In oneDNN's order, which is not ATen's."""
    paddings = (geometry.padding or (), geometry.output_padding) if geometry.transposed else (geometry.padding or (),)
    return (*map(list, (*paddings, geometry.stride, geometry.dilation)), geometry.groups)


def conv_op(geometry: Geometry) -> Any:
    return (mkldnn._convolution_transpose_pointwise if geometry.transposed else mkldnn._convolution_pointwise).default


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


def calls_to_time(problem: Problem) -> dict[str, list[Callable[[], Any]]]:
    x = torch.ones(problem.input, dtype=problem.dtype)
    is_bound_by_memory = x.dim() == 2 and len(x) <= 8
    cold_bytes, most_copies = _FROM_MEMORY if is_bound_by_memory else _FROM_OUTER_CACHE
    count = min(most_copies, math.ceil(cold_bytes / problem.dtype.itemsize / math.prod(problem.weight)))
    weights = [torch.full(problem.weight, 0.01, dtype=problem.dtype) for _ in range(count)]
    found = _linear_candidates(problem, x) if x.dim() == 2 else _conv_candidates(problem, x)
    return {name: list(map(candidate, weights)) for name, candidate in found.items()}


def _linear_candidates(problem: Problem, x: Tensor) -> dict[str, Candidate]:
    rows = len(x)

    def onednn(weight: Tensor) -> Callable[[], Any]:
        return partial(mkldnn._linear_pointwise.default, x, weight, None, *PLAIN)

    found: dict[str, Candidate] = {
        ATEN: lambda w: partial(aten.linear.default, x, w.t().contiguous().t() if problem.is_transposed else w),
        ONEDNN: onednn,
        ONEDNN_TRANSPOSED: lambda w: onednn(w.t().contiguous().t()),
        ONEDNN_PACKED: lambda w: onednn(pack_linear(w, rows, problem.is_dynamic)),
    }
    if problem.dtype != torch.float32:  # a file with oneDNN's narrow ops would raise on processors that lack them
        return {name: found[name] for name in (ATEN, ONEDNN_PACKED)}
    if torch.backends.mkl.is_available() and not problem.is_dynamic:
        found[MKL_PACKED] = lambda w: partial(mkl._mkl_linear.default, x, *pack_for_mkl(w, rows), None, rows)
    return found


def _conv_candidates(problem: Problem, x: Tensor) -> dict[str, Candidate]:
    geometry, layout = problem.geometry, channels_last(x.dim())
    last, arguments = x.clone(memory_format=layout), conv_arguments(geometry)
    usual = (geometry.stride, geometry.padding, geometry.dilation, geometry.transposed, geometry.output_padding)

    def onednn(weight: Tensor) -> Callable[[], Any]:
        return partial(conv_op(geometry), last, weight, None, *arguments, *PLAIN)

    found: dict[str, Candidate] = {
        ATEN: lambda w: partial(aten.convolution.default, x, w, None, *usual, geometry.groups),
        ONEDNN: lambda w: onednn(w.clone(memory_format=layout)),
        ONEDNN_PACKED: lambda w: onednn(pack_conv(w, arguments, problem.input)),
    }
    if problem.is_product:
        visited = last[(slice(None), slice(None), *(slice(None, None, step) for step in geometry.stride))].movedim(
            1, -1
        )
        rows = math.prod(visited.shape[:-1])

        def product(weight: Tensor) -> Callable[[], Any]:
            return partial(mkldnn._linear_pointwise.default, visited, weight, None, *PLAIN)

        found[AS_PRODUCT] = lambda w: product(w.flatten(1).t().contiguous().t())
        found[AS_PRODUCT_PACKED] = lambda w: product(pack_linear(w.flatten(1), rows, problem.is_dynamic))
    return found
