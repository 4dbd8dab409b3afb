"""Activations, residual adds and gates move into the oneDNN kernel before them.

oneDNN's ReLU, clamp and hard sigmoid turn NaN into a number, so those stay separate ops.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import has_same_layout, inverse
from frostfold.graph.nodes import aten, dtype, fake, is_tensor, operand, packet, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.views import is_reshape, permutation
from frostfold.targets.cpu.onednn import (
    ACTIVATIONS,
    KERNELS,
    activation_of,
    takes_binary,
    with_activation,
    with_binary,
)

NAME = "cpu-epilogue"
_BINARIES = {aten.add: "add", aten.mul: "mul"}


def has_epilogue(g: Rewriter, node: Node) -> bool:
    return len(node.users) == 1 and g.op(next(iter(node.users))) in (*ACTIVATIONS, *_BINARIES)


def _kernel_behind(g: Rewriter, node: Any, through: frozenset[Any] = ops.PERMUTES) -> tuple[Node, list[Node]] | None:
    """The kernel that `node` is the only view of, with the views from the outermost in."""
    views = []
    while g.private_op(node) in through or (g.private_op(node) and is_reshape(g, node)):
        views.append(node)
        node = operand(node)
    return (node, views) if g.private_op(node) in KERNELS else None


def _viewed_again(g: Rewriter, result: Node, views: list[Node]) -> Node:
    for view in reversed(views):
        result = build.clone_with_input(g, view, result)
    return result


@rule(NAME, ACTIVATIONS, exact=False)
def fuse_activation(g: Rewriter, node: Node) -> Replacement:
    found, activation = _kernel_behind(g, operand(node), ops.PERMUTES | {aten.slice}), activation_of(node)
    if found is None or activation is None:
        return None
    kernel, views = found
    args = with_activation(kernel, activation)
    return None if args is None else _viewed_again(g, g.call(kernel.target, *args), views)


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
        if found is None or other not in g.sure_dtypes:
            continue
        kernel, views = found
        if (shape(other), dtype(other)) != (shape(own), dtype(own)) or not has_same_layout(fake(own), fake(other)):
            continue
        if not takes_binary(kernel):
            continue
        for view in views:
            other = _undoing(g, view)(other)
        fused = g.call(packet(kernel).binary, *with_binary(kernel, _BINARIES[g.op(node)], other))
        return _viewed_again(g, fused, views)
    return None


RULES = (fuse_activation, fuse_binary)
