"""int8 weights and inputs. Calibration chooses how each layer tames the outliers of its input."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.folding.blocks import BLOCK_ELEMENTS
from frostfold.graph.input_rounding import rounded_input
from frostfold.graph.nodes import shape
from frostfold.graph.quantized import ROTATIONS, Call, Quantized, hadamard, rotated
from frostfold.precision.costs import PASS_COST, Processor, Rates
from frostfold.precision.format import Specimen
from frostfold.precision.formats.int8_weights import by_channel
from frostfold.precision.formats.integers import (
    Integers,
    Learned,
    held,
    mix_channels,
    scaled_levels,
    stored_rotation,
)
from frostfold.precision.formats.smoothing import Smoothing, balanced
from frostfold.precision.formats.windows import shares_one_scale
from frostfold.precision.layers import shares_weight
from frostfold.precision.observers import some_rows
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter

_ROWS_TRIED, _OUTPUTS_TRIED = 256, 128
# Each step that costs time must lower the layer's error by this factor.
_WORTH_IT = 1.07


@dataclass(frozen=True)
class _Scheme:
    rotation: Tensor | None
    smoothing: Smoothing | None = None

    @property
    def steps(self) -> list[str]:
        smoothing = self.smoothing
        taken = {
            "centred": smoothing is not None and smoothing.centre is not None,
            "smoothed": smoothing is not None,
            "rotated": self.rotation is not None,
        }
        return [step for step, is_taken in taken.items() if is_taken]

    def prepared(self, rows: Tensor) -> Tensor:
        """The input, as it is just before it is rounded."""
        return mix_channels(rows if self.smoothing is None else self.smoothing.apply(rows), -1, self.rotation)

    def encode(self, weight: Tensor) -> Quantized[Tensor]:
        weight = weight if self.smoothing is None else self.smoothing.widened(weight)
        parts = by_channel(operator.call, mix_channels(weight, 1, self.rotation), weight.dim())
        return replace(parts, rotation=self.rotation)


class Int8(Integers):
    """Weights with a scale for each output channel, and inputs on 256 levels that follow each token or image."""

    name = "int8"
    uses_calibration = needs_calibration = True
    input_dtype = torch.int8

    def encode(self, call: Call, weight: Any, sizes: tuple[int, ...]) -> Quantized[Any]:
        return _Scheme(_rotation_for(sizes[1])).encode(weight)

    def encode_in_graph(self, g: Rewriter, weight: Node) -> Quantized[Node]:
        sizes, rotation = shape(weight), None
        if (matrix := _rotation_for(sizes[1])) is not None:
            rotation = stored_rotation(g, matrix)
            weight = rotated(g.call, weight, sizes, rotation, len(matrix))
        return replace(by_channel(g.call, weight, len(sizes)), rotation=rotation)

    def fit(self, specimen: Specimen) -> Learned:
        layer, weight = specimen.layer, specimen.weight
        is_shared = shares_weight(layer)
        scheme = _Scheme(_rotation_for(weight.shape[1])) if is_shared else _best_scheme(specimen)
        parts, correction = _encode_layer(specimen, scheme)
        bias = correction if specimen.bias is None else specimen.bias + correction
        description = ", ".join(["per image" if shares_one_scale(layer) else "per token", *scheme.steps])
        return Learned(description, None if is_shared else held(specimen.scratch, parts), bias, scheme.smoothing)

    def rates(self, processor: Processor, layer: Layer) -> Rates:
        return self.integer_rates(layer, processor.int8, 1, rotation_cost=PASS_COST / 2)


@cache
def _rotation_for(channels: int) -> Tensor | None:
    width = max(width for width in ROTATIONS if channels % width == 0)
    return hadamard(width) if width > 1 else None


def _encode_layer(specimen: Specimen, scheme: _Scheme) -> tuple[Quantized[Tensor], Tensor]:
    """The parts, and what the bias must add so that the result on the mean input is exact."""
    weight, mean, groups = specimen.weight, specimen.observer.mean, specimen.layer.geometry.groups

    def response(block: Tensor, x: Tensor) -> Tensor:
        by_input = block.reshape(groups, len(block) // groups, block.shape[1], -1).sum(3)
        return (by_input @ x.reshape(groups, -1, 1)).flatten()

    encoded, corrections = [], []
    for block in weight.split(len(weight) if groups > 1 else max(4 * BLOCK_ELEMENTS // weight[0].numel(), 1)):
        encoded.append(scheme.encode(block))
        rounded = scaled_levels(encoded[-1], block.shape)
        corrections.append(response(block, mean) - response(rounded, scheme.prepared(mean)))
    whole, scales = torch.cat([each.whole for each in encoded]), torch.cat([each.scales for each in encoded])
    return replace(encoded[0], whole=whole, scales=scales), torch.cat(corrections)


def _schemes(specimen: Specimen, rows: Tensor) -> Iterator[_Scheme]:
    layer, weight, observer = specimen.layer, specimen.weight, specimen.observer
    smoothings: list[Smoothing | None] = [None]
    if layer.geometry.groups == 1:
        of_weight = torch.linalg.vector_norm(weight, dim=[0, *range(2, weight.dim())])
        for centre in [None] if layer.kernel else [None, observer.mean]:
            origin = torch.zeros_like(observer.mean) if centre is None else centre
            typical = torch.linalg.vector_norm(rows - origin, dim=0)
            smoothings += [Smoothing(balanced(size, of_weight), centre) for size in (observer.reach(origin), typical)]
    return (
        _Scheme(rotation, each)
        for rotation in dict.fromkeys([None, _rotation_for(weight.shape[1])])
        for each in smoothings
    )


def _best_scheme(specimen: Specimen) -> _Scheme:
    """Tries each on some rows and some outputs, of the first group. Each tap of a conv counts as an output."""
    layer, sample = specimen.layer, specimen.observer.sample
    inputs, taps = specimen.weight.shape[1], math.prod(layer.kernel)
    weight = some_rows(specimen.weight[: layer.channels // layer.geometry.groups], max(_OUTPUTS_TRIED // taps, 16))
    # The longest row sets the scale of a whole image.
    longest = sample[sample.square().sum(1).argmax()][None]
    rows = torch.cat([some_rows(sample, _ROWS_TRIED), *([longest] if shares_one_scale(layer) else [])])[:, :inputs]

    def centred_result(x: Tensor, filters: Tensor) -> Tensor:
        return (x - x.mean(0)) @ filters.movedim(1, 0).flatten(1)  # the bias is corrected for the mean

    expected = centred_result(rows, weight)

    def cost(scheme: _Scheme) -> float:
        image = rounded_input(scheme.prepared(rows).T[None], torch.int8, (taps if shares_one_scale(layer) else 1,))
        actual = centred_result(image[0].T, scaled_levels(scheme.encode(weight), weight.shape))
        return float((actual - expected).norm().nan_to_num(math.inf)) * _WORTH_IT ** len(scheme.steps)

    return min(_schemes(specimen, sample), key=cost)
