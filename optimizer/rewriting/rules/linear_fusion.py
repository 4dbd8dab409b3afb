"""Every way of writing a product with a constant matrix becomes `aten.linear`, on an input of any rank."""

import math
import re
from dataclasses import replace

from torch.fx import Node

from frostfold.analysis.layouts import is_contiguous
from frostfold.graph.nodes import arguments, aten, dtype, fake, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import FLOATS, narrow, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, rule
from frostfold.rewriting.rules.views import is_reshape


def _matrix(g: Rewriter, node: Node) -> Node | None:
    """The constant matrix in `node`, which may repeat it along leading dimensions."""
    while (
        g.op(node) in (aten.expand, aten.reshape) and rank(node) > 2 and shape(operand(node))[-2:] == shape(node)[-2:]
    ):
        node = operand(node)
    if not g.is_constant(node) or rank(node) < 2 or dtype(node) not in FLOATS or math.prod(shape(node)[:-2]) != 1:
        return None
    return build.reshape(g, node, shape(node)[-2:])


@rule("fuse-linear", (aten.matmul, aten.mm, aten.bmm), exact=False)
def product_to_linear(g: Rewriter, node: Node) -> Replacement:
    source = operand(node)
    matrix = _matrix(g, operand(node, 1))
    if matrix is None or shape(source)[:-1] != shape(node)[:-1]:
        return None
    return g.call(aten.linear.default, source, build.transpose(g, matrix))


@rule("fuse-linear", (aten.addmm,), exact=False)
def addmm_to_linear(g: Rewriter, node: Node) -> Replacement:
    """beta b + alpha x M = linear(x, alpha M^T, beta b). With beta = 0, b is not read, even if it is NaN."""
    given = arguments(node)
    bias, alpha, beta = given["self"], given["alpha"], given["beta"]
    if node.target is not aten.addmm.default or not all(map(g.is_constant, (bias, alpha, beta))) or alpha == 0:
        return None
    matrix = _matrix(g, given["mat2"])
    if matrix is None or shape(bias)[-1:] != shape(node)[-1:] or fake(bias).numel() != shape(node)[-1]:
        return None

    def scaled(constant: Node, factor: float) -> Node:
        return constant if factor == 1 else narrow(g, build.multiply(g, build.widen(g, constant), factor), dtype(node))

    bias = scaled(build.reshape(g, bias, shape(node)[-1:]), beta) if beta else None
    return g.call(aten.linear.default, given["mat1"], scaled(build.transpose(g, matrix), alpha), bias)


@rule("fuse-linear", (aten.linear,), exact=False)
def absorb_reshapes(g: Rewriter, node: Node) -> Replacement:
    """reshape(linear(reshape(x))): the rows need not be flattened first."""
    layer, users = read_layer(g, node), list(node.users)
    if layer is None or not all(is_reshape(g, user) for user in users):
        return None
    width = shape(layer.input)[-1]
    if is_reshape(g, layer.input) and shape(operand(layer.input))[-1:] == (width,):
        source = operand(layer.input)
        if not is_contiguous(fake(source)):
            return None  # the reshape packs the rows, and without that torch multiplies them batch by batch
    else:
        # The reshape moves up, to meet the one that flattened the rows.
        leads_on = g.private_op(layer.input) and (is_reshape(g, layer.input) or read_layer(g, layer.input))
        if not leads_on or len(users) > 1 or shape(users[0])[-1:] != shape(node)[-1:]:
            return None
        source = build.reshape(g, layer.input, (*shape(users[0])[:-1], width))
    result = replace(layer, input=source).build(g)
    return {user: build.reshape(g, result, shape(user)) for user in users}


@rule("recompose", (aten.einsum,), exact=False)
def einsum_to_matmul(g: Rewriter, node: Node) -> Replacement:
    """A product of two matrices, or of two batches of them, either of which may be transposed."""
    given = arguments(node)
    match = re.fullmatch(r"(\w*)(\w\w),(\w*)(\w\w)->\1(\w)(\w)", given["equation"].replace(" ", ""))
    if match is None or match[3] not in ("", match[1]):
        return None
    batch, left, _, right, row, column = match.groups()
    inner = left.replace(row, "")
    if len({*batch, row, column, inner}) != len(batch) + 3 or len(inner) != 1 or set(right) != {inner, column}:
        return None
    first, second = given["tensors"]
    first = first if left[0] == row else build.transpose(g, first)
    second = second if right[0] == inner else build.transpose(g, second)
    return g.call(aten.matmul.default, first, second) if shape(first)[-1] == shape(second)[-2] else None


@rule("recompose", (aten.bmm,), exact=False)
def bmm_to_matmul(g: Rewriter, node: Node) -> Replacement:
    """reshape(bmm(reshape(a), reshape(b))) is how `a @ b` is decomposed."""
    user = next(iter(node.users))
    if len(node.users) > 1 or not is_reshape(g, user) or rank(user) < 4 or shape(user)[-2:] != shape(node)[-2:]:
        return None
    factors = operand(node), operand(node, 1)
    if not any(is_reshape(g, factor) for factor in factors):
        return None
    batch = shape(user)[:-2]
    return {user: g.call(aten.matmul.default, *(build.reshape(g, f, (*batch, *shape(f)[-2:])) for f in factors))}


RULES = (product_to_linear, addmm_to_linear, absorb_reshapes, einsum_to_matmul, bmm_to_matmul)
