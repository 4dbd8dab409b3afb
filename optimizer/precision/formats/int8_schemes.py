"""How one layer is quantized: the arithmetic on its weight, and the choice of a scheme by trying each."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from frostfold.folding.blocks import BLOCK_ELEMENTS
from frostfold.graph.levels import TOP, Levels
from frostfold.graph.nodes import aten
from frostfold.precision.observers import MinMax

#: Runs an op or adds it to a graph, so that what is measured is what is built.
Call = Callable[..., Any]

_LARGEST_WEIGHT = 127
_CHANNELS_TRIED = 256
# A scheme that costs more time must lower the layer's error by this factor.
_WORTH_IT = 1.05
_MOST_SMOOTHING = 1e3


@dataclass(frozen=True)
class Scheme:
    """A smoothed layer reads `(x - mean) / spread`, or `x / spread` if it is not centred."""

    levels: Levels
    #: Of each input channel, shaped to broadcast against the weight.
    mean: Tensor
    spread: Tensor | None = None
    is_centred: bool = False

    def __str__(self) -> str:
        scale = "static" if self.levels.step else "per token"
        return scale if self.spread is None else f"{scale}, smoothed"

    def statistics(self) -> dict[str, Tensor]:
        if self.spread is None:
            return {"input_mean": self.mean}
        return {"input_mean": self.mean, "input_spread": self.spread}

    def smoothed(self, x: Tensor) -> Tensor:
        if self.spread is None:
            return x
        return (x - self.mean if self.is_centred else x) / self.spread

    def weights(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Output channels are independent, so a linear layer takes a block of them at a time."""
        rows = len(weight) if weight.dim() > 2 else max(4 * BLOCK_ELEMENTS // weight.shape[1], 1)
        whole, corrected = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight))
        scales = weight.new_empty(len(weight), *(1 for _ in weight.shape[1:]))
        for part in (slice(start, start + rows) for start in range(0, len(weight), rows)):
            given = (weight[part], weight.dim(), bias if bias is None else bias[part], self.mean, self.spread)
            whole[part], scales[part], corrected[part] = quantize_layer(operator.call, *given, self.is_centred)
        return whole, scales, corrected


def round_rows(call: Call, weight: Any, rank: int) -> tuple[Any, Any]:
    """Whole numbers, still as floats, and the scale of each output channel."""
    largest = call(aten.amax.default, call(aten.abs.default, weight), list(range(1, rank)), True)
    scales = call(aten.clamp_min.default, call(aten.div.Tensor, largest, _LARGEST_WEIGHT), torch.finfo().tiny)
    return call(aten.round.default, call(aten.div.Tensor, weight, scales)), scales


def quantize_layer(
    call: Call, weight: Any, rank: int, bias: Any, mean: Any, spread: Any, is_centred: bool
) -> tuple[Any, Any, Any]:
    """The int8 weight, its scales, and a bias with which the result on the mean input is exact."""
    scaled = weight if spread is None else call(aten.mul.Tensor, weight, spread)
    whole, scales = round_rows(call, scaled, rank)
    missing = weight
    if not is_centred:
        rounded = call(aten.mul.Tensor, whole, scales)
        missing = call(aten.sub.Tensor, weight, rounded if spread is None else call(aten.div.Tensor, rounded, spread))
    correction = call(aten.sum.dim_IntList, call(aten.mul.Tensor, missing, mean), list(range(1, rank)))
    corrected = correction if bias is None else call(aten.add.Tensor, correction, bias)
    return call(aten._to_copy.default, whole, dtype=torch.int8), scales, corrected


def for_conv(observer: MinMax, weight: Tensor, groups: int) -> Scheme:
    mean = observer.mean.reshape(groups, -1).repeat_interleave(len(weight) // groups if groups > 1 else 1, 0)
    return Scheme(observer.levels(), mean.reshape(*mean.shape, *(1,) * (weight.dim() - 2)))


def for_linear(observer: MinMax, weight: Tensor) -> Scheme:
    """The cheapest scheme that no other clearly beats on the observer's rows."""
    rows, mean = observer.sample, observer.mean
    reach = weight.square().mean(0).sqrt()
    weight = weight[:: math.ceil(len(weight) / _CHANNELS_TRIED)]
    expected = rows @ weight.T

    def error(scheme: Scheme) -> float:
        whole, scales, bias = scheme.weights(weight, None)
        actual = torch.addmm(bias, _rounded(scheme.smoothed(rows), scheme.levels), (whole * scales).T)
        return float((actual - expected).norm().nan_to_num(torch.inf))

    def per_token(extent: Tensor | None, is_centred: bool = False) -> Scheme:
        spread = None if extent is None else _spread(extent, reach)
        seen = Scheme(Levels(0), mean, spread, is_centred).smoothed(rows)
        low, high = seen.amin(1).clamp(max=0), seen.amax(1).clamp(min=0)
        zero = round(TOP * float((low / (low - high)).nanmean().nan_to_num(0.5)))
        return Scheme(Levels(min(max(zero, 2), TOP - 2)), mean, spread, is_centred)

    def best_smoothed(is_centred: bool) -> tuple[Scheme, float]:
        centre = mean if is_centred else torch.zeros_like(mean)
        peak, typical = torch.maximum(observer.high - centre, centre - observer.low), (rows - centre).square().mean(0)
        tried = (per_token(extent, is_centred) for extent in (peak, typical.sqrt()))
        return min(((scheme, error(scheme)) for scheme in tried), key=lambda pair: pair[1])

    static = [Scheme(observer.levels(), mean)] if observer.levels().step else []
    errors = [(scheme, error(scheme)) for scheme in (*static, per_token(None))]
    errors += [best_smoothed(is_centred=False), best_smoothed(is_centred=True)]
    least = min(amount for _, amount in errors)
    return next(scheme for scheme, amount in errors if amount <= _WORTH_IT * least)


def _spread(extent: Tensor, reach: Tensor) -> Tensor:
    """Shares each channel's magnitude evenly between the input and the weight, as SmoothQuant does."""
    # A channel that was quiet in calibration need not stay so.
    extent, reach = (values.maximum(values.median() / 4).clamp_min(1e-20) for values in (extent, reach))
    spread = (extent / reach).sqrt()
    return (spread / spread.median()).clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _rounded(rows: Tensor, levels: Levels) -> Tensor:
    above = TOP - levels.zero
    step = levels.step or torch.maximum(rows.amax(1, True) / above, -rows.amin(1, True) / levels.zero).clamp_min(1e-30)
    return (rows / step).round().clamp(-levels.zero, above) * step
