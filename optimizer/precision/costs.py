"""Estimates how long `frostfold.load` takes for a layer. Nothing is timed, so a choice is the same on every run.

Costs are counted in fp32 multiplications.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from frostfold.graph.nodes import example_shape, shape
from frostfold.rewriting.matchers.layers import Layer

# What two cores multiply in a microsecond, for each lane of their vectors.
_PER_LANE = 10_000
_WEIGHT_BYTE_COST = 4
# For each element of a layer's input and result.
_TRAFFIC_COST = 4
#: For each element of the input: one more pass over it.
PASS_COST = 8
# The share of a 3x3 conv's multiplications that Winograd leaves, transforms included, and how far its weights grow.
_WINOGRAD_SHARE, _WINOGRAD_GROWTH = 0.42, 2.0
_VALUES_TRIED = 4096


@dataclass(frozen=True)
class Processor:
    """How many times as fast as in fp32 the engine multiplies in each dtype."""

    lanes: int
    int16: float
    int8: float
    bf16: float


@dataclass(frozen=True)
class Rates:
    """One layer in one format."""

    #: How many times as fast as in fp32 it multiplies.
    products: float
    bytes_per_weight: float
    #: What each element of the input costs before the product.
    input_cost: float = 0.0


def this_processor() -> Processor | None:
    """None without llvmlite, where there is no engine."""
    try:
        from frostfold.runtime.engine.native.machine import this_machine
    except (ImportError, OSError):
        return None
    machine = this_machine()
    # Without VNNI, Intel's processors add the products of int16 on the ports that also multiply.
    is_twice = machine.has_int8_products or machine.cpu.startswith("znver")
    int16 = (2.0 if is_twice else 1.5) if machine.has_int16_products else 1.0
    int8, bf16 = 4.0 if machine.has_int8_products else int16, 2.0 if machine.has_bf16_products else 1.0
    return Processor(machine.lanes, int16, int8, bf16)


def fp32_rates(weight: Tensor) -> Rates:
    """The engine keeps a weight in 16 bits if they hold it exactly. A part of the weight is enough to tell."""
    values = weight[: math.ceil(_VALUES_TRIED * len(weight) / weight.numel())]
    is_narrow = any(torch.equal(values.to(half).float(), values) for half in (torch.bfloat16, torch.float16))
    return Rates(1.0, 2.0 if is_narrow else 4.0)


def microseconds(processor: Processor, layer: Layer, rates: Rates, size: float = 1.0) -> float:
    """`size` is that of the layer's input, beside the example's."""
    inputs, outputs = (size * math.prod(example_shape(node)) for node in (layer.input, layer.node))
    weights = math.prod(shape(layer.weight))
    products = outputs * weights / layer.channels

    def product_cost(count: float, bytes_per_weight: float) -> float:
        return math.hypot(count, weights * bytes_per_weight * _WEIGHT_BYTE_COST)  # the two overlap

    cost = product_cost(products / rates.products, rates.bytes_per_weight) + inputs * rates.input_cost
    if (layer.kernel, layer.geometry.stride, layer.geometry.dilation) == ((3, 3), (1, 1), (1, 1)):
        cost = min(cost, product_cost(products * _WINOGRAD_SHARE, 4 * _WINOGRAD_GROWTH))
    return (cost + (inputs + outputs) * _TRAFFIC_COST) / (processor.lanes * _PER_LANE)
