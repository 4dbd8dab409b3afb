"""Weights in four bits, in groups. The search for each group's scale is too long for a graph, so it runs here."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.folding.blocks import BLOCK_ELEMENTS
from frostfold.graph.nodes import aten, packet, shape
from frostfold.graph.quantized import Call, Quantized, as_nibbles
from frostfold.precision.costs import Processor, Rates
from frostfold.precision.format import Specimen
from frostfold.precision.formats.compensation import compensated
from frostfold.precision.formats.int8_weights import RATE_IN_GROUPS, Int8Weights
from frostfold.precision.formats.integers import Integers, Learned, held, stored
from frostfold.precision.layers import shares_weight
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter

GROUP = 32
_LOWEST, _HIGHEST = -8, 7
# The levels at which a group's largest weight is tried. Beyond the lowest, it is clipped.
_TRIED = (-8.0, -8.25, -7.75, -8.5, -7.5, -8.75, -7.25, -9.0, -7.0, 7.0, 7.35)


class Int4Weights(Integers):
    """Tables, and layers that are tied to one, stay in int8: every token reads a single row, errors and all."""

    name = "int4-weights"
    default_budget = 0.5
    uses_calibration = True
    finer = Int8Weights()
    spoiled_by = Int8Weights.spoiled_by

    def suits(self, layer: Layer) -> bool:
        is_tied = any(packet(user) is aten.embedding for user in layer.weight.users)
        return not layer.kernel and shape(layer.weight)[1] % GROUP == 0 and not is_tied

    def encode(self, call: Call, weight: Any, sizes: tuple[int, ...]) -> Quantized[Any]:
        scales = _best_scales(weight, None)
        whole = torch.empty(sizes, dtype=torch.int8, device="cpu")
        for part in _blocks(weight):
            whole[part] = _levels(weight[part].unflatten(1, (-1, GROUP)), scales[part]).flatten(1)
        return _packed(whole, scales)

    def encode_in_graph(self, g: Rewriter, weight: Node) -> Quantized[Node]:
        parts = self.encode(operator.call, g.evaluator.value(weight), shape(weight))
        return stored(g, weight.name, held(g.scratch, parts))

    def fit(self, specimen: Specimen) -> Learned | None:
        if shares_weight(specimen.layer):
            return None
        weight, rows = specimen.weight, specimen.observer.sample
        energy = rows.square().mean(0)
        scales = _best_scales(weight, (energy / energy.mean()).nan_to_num(1.0).add(0.1).view(-1, GROUP))
        whole = compensated(weight, scales.squeeze(2).float(), (_LOWEST, _HIGHEST), rows)
        return Learned("compensated", held(specimen.scratch, _packed(whole, scales)), None)

    def rates(self, processor: Processor, layer: Layer) -> Rates:
        return self.integer_rates(layer, processor.int16 * RATE_IN_GROUPS, 0.5 + 2 / GROUP)


def _packed(whole: Tensor, scales: Tensor) -> Quantized[Tensor]:
    return Quantized(as_nibbles(operator.call, whole), scales, has_nibbles=True, group=GROUP)


def _blocks(weight: Tensor) -> list[slice]:
    rows = max(BLOCK_ELEMENTS // 2 // weight.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


def _levels(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).round_().clamp_(_LOWEST, _HIGHEST)


def _by_size(groups: Tensor) -> Tensor:
    """Without calibration, large weights count most. Counting all alike clips them, and raises perplexity."""
    squares = groups.square()
    return squares + squares.mean(2, True) / 5


def _best_scales(weight: Tensor, importance: Tensor | None) -> Tensor:
    """For each group, the scale with the least squared error, which `importance` weighs by input channel.

    A negative scale gives the odd level to the positive weights.
    """
    scales = torch.empty(len(weight), weight.shape[1] // GROUP, 1, dtype=torch.bfloat16, device="cpu")
    for part in _blocks(weight):
        groups = weight[part].contiguous().unflatten(1, (-1, GROUP))
        extreme = groups.gather(2, groups.abs().argmax(2, True))
        extreme = torch.where(extreme.abs() > 1e-30, extreme, 1.0)
        groups = groups / extreme
        stress = _by_size(groups) if importance is None else importance
        best, most = torch.ones_like(extreme), torch.zeros_like(extreme)
        for level in _TRIED:
            levels = (groups * level).round_().clamp_(_LOWEST, _HIGHEST)
            stressed = levels * stress
            along, length = (stressed * groups).sum(2, True), (stressed * levels).sum(2, True)
            scale = along / length
            explained = scale * along
            best, most = torch.where(explained > most, scale, best), torch.fmax(explained, most)
        scales[part] = best * extreme
    return scales
