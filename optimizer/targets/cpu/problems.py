"""A layer as sizes alone, and the kernels that can compute it, set up on made-up data so that they can be timed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostfold.analysis.layouts import is_channels_last, is_contiguous
from frostfold.common.sizes import MIB
from frostfold.graph.geometry import Geometry
from frostfold.graph.nodes import aten, example_shape, fake, is_static, shape
from frostfold.graph.tensors import channels_last
from frostfold.rewriting.matchers.layers import Layer
from frostfold.targets.cpu.onednn import PLAIN, mkldnn
from frostfold.targets.tuning import Contestants

#: The kernels, by the names that reports show.
ATEN, ONEDNN, ONEDNN_TRANSPOSED, AS_PRODUCT = "ATen", "oneDNN", "oneDNN transposed", "oneDNN product"

# Beyond these the ranking of kernels no longer changes, and timing them would only take longer.
_MOST_ROWS, _MOST_MULTIPLICATIONS, _MOST_WEIGHTS = 512, 2_000_000_000, 1 << 24
_DYNAMIC_ROWS = (1, 16, 256)
# In a network a layer's weights have left the inner caches by the next call, so each kernel cycles through copies.
# These are the bytes to cover, and the most copies to do it with.
_FROM_OUTER_CACHE, _FROM_MEMORY = (4 * MIB, 4), (32 * MIB, 24)

#: Makes a kernel from a weight, doing first whatever folding would do.
Candidate = Callable[[Tensor], Callable[[], Any]]


@dataclass(frozen=True)
class Problem:
    """An fp32 layer. A linear layer has an input of two dimensions here, and a 1d conv is a 2d conv of height one."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    geometry: Geometry
    #: Whether a linear layer's weight is stored with its input features outermost.
    is_transposed: bool = False
    #: Whether a conv's input is not yet in channels-last, so that a oneDNN kernel must also pay for converting it.
    needs_conversion: bool = False

    def __str__(self) -> str:
        sizes, weight = ("x".join(map(str, each)) for each in (self.input, self.weight))
        if self.is_linear:
            return f"linear {sizes} -> {self.weight[0]}"
        geometry = self.geometry
        words = ["deconv" if geometry.transposed else "conv", sizes, "*", weight]
        if geometry.stride[-1] > 1:
            words.append(f"/{geometry.stride[-1]}")
        if geometry.groups > 1:
            words.append(f"g{geometry.groups}")
        if self.needs_conversion:
            words.append("from channels-first")
        return " ".join(words)

    @property
    def is_linear(self) -> bool:
        return len(self.weight) == 2

    @property
    def is_product(self) -> bool:
        """Whether the conv is a matrix product over the positions that its stride visits."""
        geometry = self.geometry
        is_pointwise = max(self.weight[2:]) == 1 and geometry.groups == 1
        return is_pointwise and not geometry.transposed and not any(geometry.padding or ())

    @property
    def part(self) -> "Problem":
        """What to time. Each kernel needs a copy of the weight, so a wide layer is cut to some of its channels."""
        if not self.is_linear or math.prod(self.weight) <= _MOST_WEIGHTS:
            return self
        return replace(self, weight=(max(_MOST_WEIGHTS // self.weight[1] // 64, 1) * 64, self.weight[1]))

    @property
    def parts(self) -> float:
        """How many times as long as `part` the whole takes."""
        return self.weight[0] / self.part.weight[0]

    @property
    def multiplications(self) -> int:
        positions = math.prod(self.input) // self.input[1] // math.prod(self.geometry.stride)
        return positions * math.prod(self.weight)


def problems_of(layer: Layer, channels: int | None = None) -> list[Problem]:
    """The layer at the example's sizes and, if it is a linear layer with dynamic rows, at others."""
    sizes, weight = example_shape(layer.input), shape(layer.weight)
    if layer.kernel:
        needs_conversion = not is_channels_last(fake(layer.input))
        conv = Problem(with_height(sizes), with_height(weight), as_2d(layer.geometry), False, needs_conversion)
        batch = max(1, min(sizes[0], _MOST_MULTIPLICATIONS * sizes[0] // max(conv.multiplications, 1)))
        return [replace(conv, input=(batch, *conv.input[1:]))]
    rows = [min(math.prod(sizes[:-1]), _MOST_ROWS)]
    if not is_static(shape(layer.input)):
        rows += _DYNAMIC_ROWS
    weight, is_transposed = (channels or weight[0], weight[1]), not is_contiguous(fake(layer.weight))
    rows = [max(1, min(count, 4 * _MOST_MULTIPLICATIONS // math.prod(weight))) for count in rows]
    return [Problem((count, weight[1]), weight, Geometry(), is_transposed) for count in dict.fromkeys(rows)]


def as_2d(geometry: Geometry) -> Geometry:
    if len(geometry.stride) != 1:
        return geometry
    return replace(
        geometry,
        stride=(1, *geometry.stride),
        dilation=(1, *geometry.dilation),
        padding=(0, *(geometry.padding or ())),
        output_padding=(0, *geometry.output_padding),
    )


def with_height(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of a 1d conv's input or weight as those of a 2d conv. Others stay."""
    return (*sizes[:2], 1, sizes[2]) if len(sizes) == 3 else sizes


def conv_op(geometry: Geometry) -> Any:
    return (mkldnn._convolution_transpose_pointwise if geometry.transposed else mkldnn._convolution_pointwise).default


def conv_arguments(geometry: Geometry) -> tuple[Any, ...]:
    """In oneDNN's order, which is not ATen's."""
    paddings = (geometry.padding or (), geometry.output_padding) if geometry.transposed else (geometry.padding or (),)
    return (*map(list, (*paddings, geometry.stride, geometry.dilation)), geometry.groups)


def calls_to_time(problem: Problem) -> Contestants:
    x = torch.ones(problem.input, dtype=torch.float32)
    is_bound_by_memory = problem.is_linear and len(x) <= 8
    cold_bytes, most_copies = _FROM_MEMORY if is_bound_by_memory else _FROM_OUTER_CACHE
    count = min(most_copies, math.ceil(cold_bytes / x.itemsize / math.prod(problem.weight)))
    weights = [x.new_full(problem.weight, 0.01) for _ in range(count)]
    candidates = _linear_candidates(problem, x) if problem.is_linear else _conv_candidates(problem, x)
    return {name: list(map(candidate, weights)) for name, candidate in candidates.items()}


def _transposed(weight: Tensor) -> Tensor:
    return weight.t().contiguous().t()


def _linear_candidates(problem: Problem, x: Tensor) -> dict[str, Candidate]:
    return {
        ATEN: lambda w: partial(aten.linear.default, x, _transposed(w) if problem.is_transposed else w),
        ONEDNN: lambda w: partial(mkldnn._linear_pointwise.default, x, w, None, *PLAIN),
        ONEDNN_TRANSPOSED: lambda w: partial(mkldnn._linear_pointwise.default, x, _transposed(w), None, *PLAIN),
    }


def _conv_candidates(problem: Problem, x: Tensor) -> dict[str, Candidate]:
    geometry, layout = problem.geometry, channels_last(x.dim())
    source = x if problem.needs_conversion else x.clone(memory_format=layout)
    usual = (geometry.stride, geometry.padding, geometry.dilation, geometry.transposed, geometry.output_padding)
    op, arguments = conv_op(geometry), conv_arguments(geometry)

    def conv(weight: Tensor) -> Any:
        return op(source.contiguous(memory_format=layout), weight, None, *arguments, *PLAIN)

    candidates: dict[str, Candidate] = {
        ATEN: lambda w: partial(aten.convolution.default, x, w, None, *usual, geometry.groups),
        ONEDNN: lambda w: partial(conv, w.clone(memory_format=layout)),
    }
    if problem.is_product:
        # The kernel itself copies an input that is strided, or whose channels are not innermost.
        positions = tuple(slice(None, None, step) for step in (1, 1, *geometry.stride))
        visited = source[positions].movedim(1, -1)
        product = partial(mkldnn._linear_pointwise.default, visited)
        candidates[AS_PRODUCT] = lambda w: partial(product, _transposed(w.flatten(1)), None, *PLAIN)
    return candidates
