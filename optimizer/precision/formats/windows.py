"""A short 1d conv as a linear layer on its windows, so that each window of the input gets a scale of its own.

With one scale for a whole recording, its quiet passages would be left with few levels.
"""

from dataclasses import replace
from typing import Any

from frostfold.graph.nodes import aten, shape
from frostfold.graph.quantized import Call, Quantized
from frostfold.rewriting.matchers.layers import Layer

# Each element of the input is rounded once for each window that it is in.
_MOST_OVERLAP = 3


def takes_windows(layer: Layer) -> bool:
    geometry = layer.geometry
    if len(layer.kernel) != 1 or geometry.groups != 1 or geometry.dilation != (1,) or geometry.padding is None:
        return False
    (taps,), (stride,) = layer.kernel, geometry.stride
    return 1 < taps <= _MOST_OVERLAP * stride and shape(layer.weight)[1] % 4 == 0


def shares_one_scale(layer: Layer) -> bool:
    """Whether all positions of an image are rounded alike."""
    return any(taps > 1 for taps in layer.kernel) and not takes_windows(layer)


def windows_of(call: Call, layer: Layer, x: Any) -> Any:
    """[batch, channel, time] as [batch, window, taps and channels]."""
    (padding,) = layer.geometry.padding or (0,)
    rows = call(aten.transpose.int, x, 1, 2)
    if padding:
        rows = call(aten.constant_pad_nd.default, rows, [0, 0, padding, padding])
    windows = call(aten.unfold.default, rows, 1, *layer.kernel, *layer.geometry.stride)
    return call(aten.flatten.using_ints, call(aten.transpose.int, windows, 2, 3), 2)


def as_matrix(call: Call, layer: Layer, parts: Quantized[Any]) -> tuple[Quantized[Any], tuple[int, int]]:
    """The conv's weight for those windows, and its sizes."""
    outputs, inputs, taps = shape(layer.weight)
    whole = call(aten.reshape.default, call(aten.transpose.int, parts.whole, 1, 2), [outputs, taps * inputs])
    scales = call(aten.reshape.default, parts.scales, [outputs, 1])
    return replace(parts, whole=call(aten.clone.default, whole), scales=scales), (outputs, taps * inputs)
