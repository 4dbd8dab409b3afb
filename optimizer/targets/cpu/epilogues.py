"""Activations, residual adds and gates move into the oneDNN kernel before them.

oneDNN's ReLU, clamp and hard sigmoid turn NaN into a number, so those are fused only by `frostfold.load`,
which can tell when no NaN will occur.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.nodes import arguments, aten, dtype, fake, is_tensor, operand, packet, shape
from frostfold.rewrite import build
from frostfold.rewrite.layouts import has_same_layout, inverse
from frostfold.rewrite.rewriter import Rewriter
from frostfold.rewrite.rule import Replacement, rule
from frostfold.rules.views import is_reshape, permutation
from frostfold.targets.cpu.kernels import mkldnn

NAME = "cpu-epilogue"


def _available(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(mkldnn, name) for name in names if hasattr(mkldnn, name))


CONVS = _available("_convolution_pointwise", "_convolution_transpose_pointwise")
KERNELS = (*CONVS, *_available("_linear_pointwise"))
_PLAIN_ACTIVATIONS = {aten.silu: "swish", aten.sigmoid: "sigmoid", aten.tanh: "tanh", aten.hardswish: "hardswish"}
_ACTIVATIONS = (*_PLAIN_ACTIVATIONS, aten.gelu, aten.leaky_relu)
_BY_NAME = {op.__name__: op for op in _ACTIVATIONS}
_BINARIES = {aten.add: "add", aten.mul: "mul"}


def has_epilogue(g: Rewriter, node: Node) -> bool:
    return len(node.users) == 1 and g.op(next(iter(node.users))) in (*_ACTIVATIONS, *_BINARIES, aten.relu)


def with_activation(kernel: Node, activation: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The kernel's arguments with this activation, if it has room for one."""
    takes_one = str(kernel.target).startswith("mkldnn.") and arguments(kernel).keys() & {"scalars", "unary_scalars"}
    return (*kernel.args[:-3], *activation) if takes_one and kernel.args[-3] in ("none", None) else None


def _kernel_behind(g: Rewriter, node: Any, through: frozenset[Any] = ops.PERMUTES) -> tuple[Node, list[Node]] | None:
    """The kernel that `node` is the only view of, with the views from the outermost in."""
    views = []
    while g.private_op(node) in through or (g.private_op(node) and is_reshape(g, node)):
        views.append(node)
        node = operand(node)
    return (node, views) if g.private_op(node) in KERNELS else None


def _viewed_again(g: Rewriter, result: Node, views: list[Node]) -> Node:
    for view in reversed(views):
        result = build.again(g, view, result)
    return result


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


@rule(NAME, _ACTIVATIONS, exact=False)
def fuse_activation(g: Rewriter, node: Node) -> Replacement:
    found, activation = _kernel_behind(g, operand(node), ops.PERMUTES | {aten.slice}), activation_of(node)
    args = found and activation and with_activation(found[0], activation)
    return _viewed_again(g, g.call(found[0].target, *args), found[1]) if found and args else None


def _undoing(g: Rewriter, view: Node) -> Callable[[Node], Node]:
    if g.op(view) in ops.PERMUTES:
        return lambda node: build.permute(g, node, inverse(permutation(view)))
    return lambda node: build.reshape(g, node, shape(operand(view)))


@rule(NAME, _BINARIES, exact=False)
def fuse_binary(g: Rewriter, node: Node) -> Replacement:
    if len(node.args) != 2 or node.kwargs or len(node.all_input_nodes) != 2 or not all(map(is_tensor, node.args)):
        return None
    for own, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
        found = _kernel_behind(g, own)
        if found is None or found[0].args[-3] != "none" or not hasattr(packet(found[0]), "binary"):
            continue
        if (shape(other), dtype(other)) != (shape(own), dtype(own)) or not has_same_layout(fake(own), fake(other)):
            continue
        if other not in g.sure_dtypes or found[0].target is not packet(found[0]).default:
            continue
        kernel, views = found
        for view in views:
            other = _undoing(g, view)(other)
        source, *rest = kernel.args[:-3]
        tail = (None, None, [None], None) if packet(kernel) in CONVS else ()
        return _viewed_again(
            g, g.call(packet(kernel).binary, source, other, *rest, _BINARIES[g.op(node)], *tail), views
        )
    return None


RULES = (fuse_activation, fuse_binary)
