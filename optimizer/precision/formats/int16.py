"""int16: twice the multiplications of fp32, with the error of fp16."""

import math
from typing import Any

import torch

from frostfold.graph.input_rounding import LARGEST_INT16, LONGEST_ROW
from frostfold.graph.nodes import aten
from frostfold.graph.quantized import Call, Quantized
from frostfold.precision.costs import Processor, Rates
from frostfold.precision.formats.integers import Integers, as_whole, largest_of_each
from frostfold.rewriting.matchers.layers import Layer


class Int16(Integers):
    """Each output channel's weights are as long a vector as can be, without any sum overflowing 32 bits."""

    name = "int16"

    def encode(self, call: Call, weight: Any, sizes: tuple[int, ...]) -> Quantized[Any]:
        axes = list(range(1, len(sizes)))
        # Rounding moves each element by up to a half.
        longest = LONGEST_ROW - math.sqrt(math.prod(sizes[1:])) / 2 - 1
        largest = largest_of_each(call, weight, axes)
        # Beside the largest element, no square overflows or vanishes.
        length = call(aten.linalg_vector_norm.default, call(aten.div.Tensor, weight, largest), 2, axes, True)
        share = call(aten.clamp_min.default, call(aten.div.Tensor, length, longest), 1 / LARGEST_INT16)
        scales = call(aten.mul.Tensor, largest, share)
        return Quantized(as_whole(call, weight, scales, torch.int16), scales)

    def rates(self, processor: Processor, layer: Layer) -> Rates:
        return self.integer_rates(layer, processor.int16, 2)
