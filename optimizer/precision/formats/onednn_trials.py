"""One layer in each format, on the oneDNN kernels that `frostfold.load` would use: to try it out, and to time it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostfold.analysis.layouts import is_contiguous
from frostfold.common.sizes import MIB
from frostfold.graph.levels import Levels
from frostfold.graph.nodes import fake
from frostfold.graph.scratch import Scratch
from frostfold.precision.format import Benchmark, LayerFunction
from frostfold.precision.formats.int8_schemes import Scheme
from frostfold.precision.formats.marked import shapes_of
from frostfold.rewriting.matchers.layers import Layer
from frostfold.runtime.onednn import low_precision
from frostfold.runtime.onednn.kernels import PLAIN
from frostfold.runtime.onednn.low_precision import Kernel, Shapes
from frostfold.targets.cpu.problems import problems_of

# Much of what a narrow weight saves is memory traffic, so each kernel cycles through more copies than the caches hold.
_COLD_BYTES, _MOST_COPIES = 48 * MIB, 48


class Fp32Trial:
    """The baseline, against which the error and the time of every format are measured."""

    least_saving = 0.0

    def function(
        self, layer: Layer, weight: Tensor, bias: Tensor | None, fit: None, scratch: Scratch | None
    ) -> LayerFunction:
        shapes = shapes_of(layer)
        make = partial(low_precision.floating, _with_height(weight), shapes, packs=bool(shapes.conv))
        return _function(layer, make, bias, scratch)

    def benchmark(self, layer: Layer, fit: None) -> Benchmark:
        return _benchmark(layer, low_precision.floating)


class Bf16Trial:
    """Without bf16 instructions only the weight is rounded, and there is no time to measure."""

    least_saving = 0.0

    def function(
        self, layer: Layer, weight: Tensor, bias: Tensor | None, fit: None, scratch: Scratch | None
    ) -> LayerFunction:
        computed_in = torch.bfloat16 if low_precision.is_native(torch.bfloat16) else torch.float32
        shapes = shapes_of(layer)

        def make() -> Kernel:
            return low_precision.floating(_with_height(weight).bfloat16().to(computed_in), shapes, packs=not scratch)

        return _function(layer, make, bias, scratch)

    def benchmark(self, layer: Layer, fit: None) -> Benchmark | None:
        if not low_precision.is_native(torch.bfloat16):
            return None
        # Between convs the casts cancel. Between linear layers there is usually a norm, which stays in fp32.
        input_dtype = torch.bfloat16 if layer.kernel else torch.float32
        return _benchmark(layer, lambda weight, shapes: low_precision.floating(weight.bfloat16(), shapes), input_dtype)


class Int8Trial:
    """Its error is the largest, so `auto` takes it only where it saves a tenth of the time."""

    least_saving = 0.1

    def function(
        self, layer: Layer, weight: Tensor, bias: Tensor | None, fit: Scheme, scratch: Scratch | None
    ) -> LayerFunction:
        whole, scales, corrected = fit.weights(weight, bias)
        whole = scratch.hold(whole) if scratch else whole
        make = partial(low_precision.int8, _with_height(whole), _with_height(scales), fit.levels, shapes_of(layer))
        quantized = _function(layer, make, corrected, scratch)
        return lambda x: quantized(fit.smoothed(x))

    def benchmark(self, layer: Layer, fit: Scheme) -> Benchmark | None:
        if not low_precision.is_native(torch.int8):
            return None
        # The time depends only on whether there is a zero point, and on whether the step is static.
        step = 1.0 if fit.levels.step else 0.0
        levels = Levels(min(fit.levels.zero, 1), step, step)

        def make(weight: Tensor, shapes: Shapes) -> Kernel:
            scales = torch.ones(len(weight), *(1 for _ in weight.shape[1:]))
            return low_precision.int8(weight.to(torch.int8), scales, levels, shapes)

        benchmark = _benchmark(layer, make)
        return replace(benchmark, key=f"{benchmark.key} {levels}")


def _with_height(value: Tensor) -> Tensor:
    """A 1d conv runs as a 2d conv of height one."""
    return value.unsqueeze(2) if value.dim() == 3 else value


def _function(layer: Layer, make: Callable[[], Kernel], bias: Tensor | None, scratch: Scratch | None) -> LayerFunction:
    kernel = low_precision.made(make, at_each_call=scratch is not None)
    geometry, is_1d = shapes_of(layer).conv, len(layer.kernel) == 1
    dense_bias = None if bias is None else bias.contiguous()
    must_be_contiguous = is_contiguous(fake(layer.node))

    def run(x: Tensor) -> Tensor:
        result = kernel(x.unsqueeze(2) if is_1d else x, None, dense_bias, *geometry, *PLAIN)
        result = result.squeeze(2) if is_1d else result
        return result.contiguous() if must_be_contiguous else result

    return run


def _benchmark(
    layer: Layer, make: Callable[[Tensor, Shapes], Kernel], input_dtype: torch.dtype = torch.float32
) -> Benchmark:
    problem, whole = problems_of(layer)[0], shapes_of(layer)
    shapes, weight_sizes = replace(whole, input=problem.input), problem.part.weight

    def set_up() -> list[Callable[[], Any]]:
        x, weight = torch.ones(shapes.input, dtype=input_dtype), torch.ones(weight_sizes)
        x = x.contiguous(memory_format=torch.channels_last) if shapes.conv else x
        arguments = (x, None, torch.ones(len(weight)), *shapes.conv, *PLAIN)
        copies = min(_MOST_COPIES, math.ceil(_COLD_BYTES / weight.nbytes))
        return [partial(make(weight, shapes), *arguments) for _ in range(copies)]

    scale = problem.parts * math.prod(whole.input) / math.prod(shapes.input)
    return Benchmark(f"{shapes} {weight_sizes}", set_up, scale)
