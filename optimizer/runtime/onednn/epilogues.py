"""The activations that oneDNN's kernels can apply to their own result."""

from typing import Any

from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, packet
from frostfold.runtime.onednn.kernels import mkldnn


def _available(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(mkldnn, name) for name in names if hasattr(mkldnn, name))


CONVS = _available("_convolution_pointwise", "_convolution_transpose_pointwise")
KERNELS = (*CONVS, *_available("_linear_pointwise"))
_PLAIN_ACTIVATIONS = {aten.silu: "swish", aten.sigmoid: "sigmoid", aten.tanh: "tanh", aten.hardswish: "hardswish"}
ACTIVATIONS = (*_PLAIN_ACTIVATIONS, aten.gelu, aten.leaky_relu)
_BY_NAME = {op.__name__: op for op in ACTIVATIONS}


def with_activation(kernel: Node, activation: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The kernel's arguments with this activation, if it has room for one."""
    takes_one = str(kernel.target).startswith("mkldnn.") and arguments(kernel).keys() & {"scalars", "unary_scalars"}
    return (*kernel.args[:-3], *activation) if takes_one and kernel.args[-3] in ("none", None) else None


def activation_of(node: Node) -> tuple[Any, ...] | None:
    """oneDNN's arguments for an activation that keeps NaNs, in place or not."""
    op = (
        _BY_NAME.get(getattr(packet(node), "__name__", "").rstrip("_"))
        if str(node.target).startswith("aten.")
        else None
    )
    if op is aten.gelu:
        return "gelu", [None], arguments(node)["approximate"]
    if op is aten.leaky_relu:
        slope = arguments(node)["negative_slope"]
        return None if isinstance(slope, Node) or abs(slope) < 1e-30 else ("leaky_relu", [float(slope)], "")
    return None if op is None else (_PLAIN_ACTIVATIONS[op], [None], "")
