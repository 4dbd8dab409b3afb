"""oneDNN's ops, and what each can do to its own result: apply an activation, or combine it with another tensor."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, op_name, packet

mkldnn: Any = torch.ops.mkldnn


class Activation(NamedTuple):
    """The last three arguments of a kernel."""

    name: str | None
    #: An empty list cannot be saved, so `[None]` stands for it.
    scalars: list[float | None]
    algorithm: str | None


PLAIN = Activation("none", [None], "")


def _available(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(mkldnn, name) for name in names if hasattr(mkldnn, name))


CONVS = _available("_convolution_pointwise", "_convolution_transpose_pointwise")
KERNELS = (*CONVS, *_available("_linear_pointwise"))
_PLAIN_ACTIVATIONS = {aten.silu: "swish", aten.sigmoid: "sigmoid", aten.tanh: "tanh", aten.hardswish: "hardswish"}
ACTIVATIONS = (*_PLAIN_ACTIVATIONS, aten.gelu, aten.leaky_relu)
_BY_NAME = {f"aten.{op.__name__}": op for op in ACTIVATIONS}
# A conv that combines its result with another tensor spells the lack of an activation in its own way.
_NONE_AFTER_BINARY = Activation(None, [None], None)


def activation_of(node: Node) -> Activation | None:
    """For an activation that keeps NaNs, in place or not."""
    op = _BY_NAME.get(op_name(node.target).removesuffix("_"))
    if op is aten.gelu:
        return Activation("gelu", [None], arguments(node)["approximate"])
    if op is aten.leaky_relu:
        slope = arguments(node)["negative_slope"]
        return None if isinstance(slope, Node) or abs(slope) < 1e-30 else Activation("leaky_relu", [float(slope)], "")
    return None if op is None else Activation(_PLAIN_ACTIVATIONS[op], [None], "")


def _before_activation(kernel: Node) -> tuple[Any, ...] | None:
    """The kernel's other arguments, if it can take an activation and has none yet."""
    if packet(kernel) not in CONVS and kernel.target is not packet(kernel).default:
        return None
    others, last = kernel.args[: -len(PLAIN)], kernel.args[-len(PLAIN) :]
    return others if Activation._make(last).name in (PLAIN.name, _NONE_AFTER_BINARY.name) else None


def with_activation(kernel: Node, activation: Activation) -> tuple[Any, ...] | None:
    """The kernel's arguments with this activation, if it has room for one."""
    others = _before_activation(kernel)
    return None if others is None else (*others, *activation)


def takes_binary(kernel: Node) -> bool:
    """Whether the kernel has no epilogue yet, and has an overload `binary`."""
    op = packet(kernel)
    return kernel.target is op.default and hasattr(op, "binary") and _before_activation(kernel) is not None


def with_binary(kernel: Node, name: str, other: Node) -> tuple[Any, ...]:
    """The arguments of the overload `binary`, which adds `other` to the result or multiplies by it, as `name` says."""
    source, *layer = kernel.args[: -len(PLAIN)]
    if packet(kernel) not in CONVS:
        return (source, other, *layer, name)
    factor = None
    return (source, other, *layer, name, factor, *_NONE_AFTER_BINARY)
