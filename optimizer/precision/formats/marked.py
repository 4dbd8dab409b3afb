"""The form that a low-precision layer takes in a file: an ATen op with a mark, which `load` gives a oneDNN kernel."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis.layouts import is_channels_last
from frostfold.graph import marks
from frostfold.graph.nodes import aten, example_shape, fake, is_static, rank, shape
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.runtime.onednn.low_precision import Shapes
from frostfold.targets.cpu.lowering import is_lowerable
from frostfold.targets.cpu.problems import as_2d, conv_arguments, with_height


def has_kernels(layer: Layer) -> bool:
    """Linear layers, and plain convs of one or two dimensions."""
    return is_lowerable(layer) and rank(layer.node) > 1 and len(layer.kernel) < 3 and not layer.geometry.transposed


def shapes_of(layer: Layer) -> Shapes:
    """A 1d conv is a 2d conv of height one."""
    sizes = example_shape(layer.input)
    return Shapes(
        with_height(sizes) if layer.kernel else sizes,
        conv_arguments(as_2d(layer.geometry)) if layer.kernel else (),
        not is_static(shape(layer.input)),
    )


def as_image(g: Rewriter, layer: Layer, value: Node) -> Node:
    """A conv's input or weight with four dimensions, in channels-last."""
    if len(layer.kernel) == 1:
        value = g.call(aten.unsqueeze.default, value, 2)
    if not layer.kernel or is_channels_last(fake(value)):
        return value
    return g.call(aten.contiguous.default, value, memory_format=torch.channels_last)


def marked(g: Rewriter, layer: Layer, mark: dict[str, Any], **operands: Node | None) -> Node:
    """The layer as an ATen op, which is right on any processor. The weight must have been through `as_image`."""
    new = replace(layer, **operands)  # type: ignore[arg-type]
    if layer.kernel:
        padding, stride, dilation, groups = shapes_of(layer).conv
        source = as_image(g, layer, new.input)
        result = g.call(aten.conv2d.default, source, new.weight, new.bias, stride, padding, dilation, groups)
    else:
        result = g.call(aten.linear.default, new.input, new.weight, new.bias)
    marks.LOW_PRECISION.set(result, mark)
    return g.call(aten.squeeze.dim, result, 2) if len(layer.kernel) == 1 else result
