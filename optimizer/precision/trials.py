"""One layer in each precision, on the kernels that `frostfold.load` would use: to try it out, and to time it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostfold.analysis.layouts import is_contiguous
from frostfold.common.sizes import MIB
from frostfold.graph.nodes import fake
from frostfold.graph.scratch import Scratch
from frostfold.precision import sites
from frostfold.precision.schemes import Scheme
from frostfold.precision.sites import BF16, FP32, INT8
from frostfold.rewriting.matchers.layers import Layer
from frostfold.runtime.onednn import low_precision
from frostfold.runtime.onednn.kernels import PLAIN
from frostfold.runtime.onednn.low_precision import Levels, Shapes
from frostfold.targets.cpu.lowering import problems_of
from frostfold.targets.tuning import Timings, Tuner

# Much of what a narrow weight saves is memory traffic, so each kernel cycles through more copies than the caches hold.
_COLD_BYTES, _MOST_COPIES = 48 * MIB, 48


def versions(
    layer: Layer, weight: Tensor, bias: Tensor | None, scheme: Scheme, scratch: Scratch | None
) -> dict[str, Callable[[Tensor], Tensor]]:
    """With `scratch`, the layer keeps nothing large in memory between calls."""
    shapes, is_1d = sites.shapes_of(layer), len(layer.kernel) == 1
    whole, scales, corrected = scheme.weights(weight, bias)
    whole = scratch.hold(whole) if scratch else whole
    if is_1d:
        weight, whole, scales = (value.unsqueeze(2) for value in (weight, whole, scales))
    keeps_layout = not is_contiguous(fake(layer.node))

    def run(kernel: low_precision.Kernel, bias: Tensor | None, x: Tensor) -> Tensor:
        result = kernel(x.unsqueeze(2) if is_1d else x, None, bias, *shapes.conv, *PLAIN)
        result = result.squeeze(2) if is_1d else result
        return result if keeps_layout else result.contiguous()

    def version(make: Callable[[], low_precision.Kernel], bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(run, low_precision.made(make, at_each_call=scratch is not None), bias)

    bias = bias if bias is None else bias.contiguous()
    half = torch.bfloat16 if low_precision.is_native(torch.bfloat16) else torch.float32
    quantized = version(partial(low_precision.int8, whole, scales, scheme.levels, shapes), corrected)
    return {
        FP32: version(partial(low_precision.floating, weight, shapes, packs=bool(shapes.conv)), bias),
        BF16: version(lambda: low_precision.floating(weight.bfloat16().to(half), shapes, packs=not scratch), bias),
        INT8: lambda x: quantized(scheme.smoothed(x)),
    }


def microseconds(tuner: Tuner, layer: Layer, scheme: Scheme) -> Timings:
    """For each precision that the processor has. Empty once the time for measuring is used up."""
    problem, whole = problems_of(layer)[0], sites.shapes_of(layer)
    shapes = replace(whole, input=problem.input)
    levels = Levels(min(scheme.levels.zero, 1), *[1.0] * 2 * bool(scheme.levels.step))
    native = [name for name, dtype in ((BF16, torch.bfloat16), (INT8, torch.int8)) if low_precision.is_native(dtype)]
    set_up = partial(_calls_to_time, shapes, problem.part.weight, levels, native)
    timings = problem.from_part(tuner.measure(f"precisions {native} {shapes} {problem.part.weight} {levels}", set_up))
    # A large input is timed on a part.
    return {name: time * math.prod(whole.input) / math.prod(shapes.input) for name, time in timings.items()}


def _calls_to_time(
    shapes: Shapes, sizes: tuple[int, ...], levels: Levels, native: list[str]
) -> dict[str, list[Callable[[], Any]]]:
    x, weight, bias = torch.ones(shapes.input), torch.ones(sizes), torch.ones(sizes[0])
    x = x.contiguous(memory_format=torch.channels_last) if shapes.conv else x
    scales = bias.reshape(-1, *(1 for _ in sizes[1:]))
    makers: dict[str, tuple[Callable[[], low_precision.Kernel], Tensor]] = {
        FP32: (lambda: low_precision.floating(weight, shapes), x),
        # Between convs the casts cancel. Between linear layers there is usually a norm.
        BF16: (lambda: low_precision.floating(weight.bfloat16(), shapes), x.bfloat16() if shapes.conv else x),
        INT8: (lambda: low_precision.int8(weight.to(torch.int8), scales, levels, shapes), x),
    }
    copies = range(min(_MOST_COPIES, math.ceil(_COLD_BYTES / weight.nbytes)))
    return {
        name: [partial(make(), source, None, bias, *shapes.conv, *PLAIN) for _ in copies]
        for name, (make, source) in makers.items()
        if name in (FP32, *native)
    }
