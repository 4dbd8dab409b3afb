"""Weights in int8, in groups, for products that wait for memory. The input keeps 16 bits."""

from typing import Any

import torch

from frostfold.graph.nodes import aten, shape
from frostfold.graph.quantized import Call, Quantized
from frostfold.precision.costs import Processor, Rates
from frostfold.precision.formats.integers import Integers, as_whole, largest_of_each
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rules.binary_folding import fold_norm_into_following

LARGEST_INT8 = 127
#: What is left of the rate of int16, if each group's sum must be scaled.
RATE_IN_GROUPS = 0.9
_GROUPS = (64, 32)


class Int8Weights(Integers):
    """A conv, or a layer whose inputs do not divide into groups, has one scale for each output channel."""

    name = "int8-weights"
    default_budget = 0.05
    # A norm's gain is small where its input is large. Folded in, it would give those channels the fewest levels.
    spoiled_by = (fold_norm_into_following.name,)

    def encode(self, call: Call, weight: Any, sizes: tuple[int, ...]) -> Quantized[Any]:
        group = _group_for(sizes)
        if group is None:
            return by_channel(call, weight, len(sizes))
        groups = call(aten.reshape.default, weight, [sizes[0], sizes[1] // group, group])
        # bf16 has the range of fp32. Rounding a scale to it can cost half a level.
        scales = call(aten.div.Tensor, largest_of_each(call, groups, [2]), LARGEST_INT8 - 0.5)
        scales = call(aten.contiguous.default, call(aten._to_copy.default, scales, dtype=torch.bfloat16))
        rounded = call(aten.round.default, call(aten.div.Tensor, groups, scales))
        whole = call(aten._to_copy.default, call(aten.reshape.default, rounded, list(sizes)), dtype=torch.int8)
        return Quantized(call(aten.contiguous.default, whole), scales, group=group)

    def rates(self, processor: Processor, layer: Layer) -> Rates:
        if group := _group_for(shape(layer.weight)):
            return self.integer_rates(layer, processor.int16 * RATE_IN_GROUPS, 1 + 2 / group)
        return self.integer_rates(layer, processor.int16, 1)


def by_channel(call: Call, weight: Any, rank: int) -> Quantized[Any]:
    scales = call(aten.div.Tensor, largest_of_each(call, weight, list(range(1, rank))), LARGEST_INT8)
    return Quantized(as_whole(call, weight, scales, torch.int8), scales)


def _group_for(sizes: tuple[int, ...]) -> int | None:
    return next((group for group in _GROUPS if len(sizes) == 2 and sizes[1] % group == 0), None)
