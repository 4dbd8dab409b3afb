"""Spelled-out RMSNorm and LayerNorm become the single op, which then takes in its scale and shift."""

from typing import Any

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_static, is_tensor, operand, rank, shape
from frostfold.report.advice import CAST_THE_INPUT
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import AFFINES, read_affine
from frostfold.rewriting.matchers.layers import FLOATS, narrow
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule


def _trailing_dims(g: Rewriter, node: Any, op: Any) -> int | None:
    """How many of the last dimensions a reduction covers, if it covers just those and keeps them."""
    if g.op(node) is not op or not (given := arguments(node)).get("keepdim") or not given.get("dim"):
        return None
    count, total = len(given["dim"]), rank(node)
    is_trailing = total and sorted(dim % total for dim in given["dim"]) == list(range(total - count, total))
    return count if is_trailing and dtype(node) == dtype(operand(node)) else None


def _squared(g: Rewriter, node: Node) -> Node | None:
    op = g.op(node)
    is_power = op is aten.pow and is_tensor(node.args[0]) and g.scalar(node.args[1]) == 2
    return operand(node) if is_power or op is aten.square or (op is aten.mul and node.args[0] is node.args[1]) else None


def _under_root(g: Rewriter, node: Any, power: float) -> Node | None:
    """The v in v ** power, for a power of one half or minus one half."""
    op = g.op(node)
    if op is (aten.sqrt if power > 0 else aten.rsqrt) or (op is aten.pow and g.scalar(node.args[1]) == power):
        return operand(node)
    return _under_root(g, operand(node), -power) if op is aten.reciprocal else None


def _plus_epsilon(g: Rewriter, node: Node | None) -> tuple[Node, float] | None:
    if node is None or g.op(node) is not aten.add or arguments(node)["alpha"] != 1:
        return None
    left, right = node.args[:2]
    for value, epsilon in ((left, right), (right, left)):
        if is_tensor(value) and (number := g.scalar(epsilon)) is not None and number >= 0:
            return value, number  # type: ignore[return-value]
    return None


def _centred(g: Rewriter, node: Node, dims: int) -> Node | None:
    """The x in x - mean(x)."""
    if g.op(node) is not aten.sub or arguments(node)["alpha"] != 1:
        return None
    mean: Any = node.args[1]
    return operand(node) if _trailing_dims(g, mean, aten.mean) == dims and operand(mean) is operand(node) else None


def _is_biased(variance: Node) -> bool:
    given = arguments(variance)
    return given.get("unbiased") is False or given.get("correction") == 0


def _is_widened(g: Rewriter, source: Node, wide: Node) -> bool:
    is_cast = g.op(wide) in ops.CASTS and operand(wide) is source
    return is_cast and dtype(source) in FLOATS and dtype(wide).itemsize > dtype(source).itemsize


def _normalized(g: Rewriter, numerator: Node, spread: Node, epsilon: float) -> Node | None:
    """numerator / sqrt(spread + epsilon) as one op."""
    if dims := _trailing_dims(g, spread, aten.mean):
        op, x = aten.rms_norm.default, _squared(g, operand(spread))
        # A half-precision value is often widened for the statistics only, and then by promotion.
        if x is None or not (x is numerator or _is_widened(g, numerator, x)):
            return None
    elif (dims := _trailing_dims(g, spread, aten.var)) and _is_biased(spread):
        op, x = aten.layer_norm.default, operand(spread)
        if _centred(g, numerator, dims) is not x:
            return None
    else:
        return None
    if dtype(x) not in FLOATS or not is_static(shape(x)[-dims:]):
        return None
    return g.call_by_name(op, {"input": x, "normalized_shape": list(shape(x)[-dims:]), "eps": epsilon})


@rule("recognize-norm", (aten.mul, aten.div), exact=False)
def recognize_norm(g: Rewriter, node: Node) -> Replacement:
    if len(node.args) != 2 or not all(map(is_tensor, node.args)) or node.kwargs.get("rounding_mode"):
        return None
    first, second = operand(node), operand(node, 1)
    readings = [(first, second, 0.5)] if g.op(node) is aten.div else [(first, second, -0.5), (second, first, -0.5)]
    for numerator, root, power in readings:
        if (statistics := _plus_epsilon(g, _under_root(g, root, power))) is None:
            continue
        if result := _normalized(g, numerator, *statistics):
            return result
        # (weight * x) / sqrt(...)
        affine = read_affine(g, numerator) if g.private_op(numerator) is aten.mul else None
        if affine and (result := _normalized(g, affine.input, *statistics)):
            return g.call(numerator.target, *(result if arg is affine.input else arg for arg in numerator.args))
    return None


@rule("recognize-norm", (aten.rms_norm,), exact=False)
def centred_rms_to_layer_norm(g: Rewriter, node: Node) -> Replacement:
    given = arguments(node)
    x = _centred(g, given["input"], len(given["normalized_shape"]))
    if x is None or given["eps"] is None:
        return None
    return g.call(aten.layer_norm.default, x, given["normalized_shape"], given["weight"], None, given["eps"])


@rule("recognize-norm", AFFINES, exact=False)
def absorb_scale_and_shift(g: Rewriter, node: Node) -> Replacement:
    """(n w + b) s + t = n (w s) + (b s + t)"""
    affine = read_affine(g, node)
    if affine is None or g.private_op(affine.input) not in (aten.layer_norm, aten.rms_norm):
        return None
    norm, given = affine.input, arguments(affine.input)
    weight, bias, sizes = given["weight"], given.get("bias"), given["normalized_shape"]
    if len(sizes) != 1 or not is_static(sizes) or affine.axes not in ((), (rank(node) - 1,)):
        return None
    if not g.is_constant(weight) or not g.is_constant(bias) or (affine.shifts and "bias" not in given):
        return None
    if any(vector and dtype(vector) != dtype(node) for vector in (weight, bias)):
        return None
    affine.require_no_conversion(g)
    if g.op(norm) is aten.layer_norm and weight is None and bias is None and norm not in g.sure_dtypes:
        raise Refusal("with a weight, the norm would raise on an input of another dtype", CAST_THE_INPUT)
    others = [source for source in node.all_input_nodes if source is not norm]
    is_plain = len(others) == 1 and (shape(others[0]), dtype(others[0])) == (tuple(sizes), dtype(node))
    if is_plain and g.op(node) is aten.mul and weight is None and bias is None and fake(others[0]).is_contiguous():
        return g.call_by_name(norm.target, given | {"weight": others[0]})
    scale, shift = affine.vectors(g, sizes[0])
    if scale:
        weight = narrow(g, build.multiply(g, scale, weight and build.widen(g, weight)), dtype(node))
    total = build.add(g, bias and build.multiply(g, build.widen(g, bias), scale), shift)
    bias = total and narrow(g, total, dtype(node))
    return g.call_by_name(norm.target, given | {"weight": weight, "bias": bias})


RULES = (recognize_norm, centred_rms_to_layer_norm, absorb_scale_and_shift)
