"""Spelled-out GELU, SiLU, hard swish and hard sigmoid become the single op."""

import math
from typing import Any

from torch.fx import Node

from frostfold.analysis.dtypes import Certainty
from frostfold.graph.nodes import arguments, aten, dtype, is_tensor, operand, shape
from frostfold.report.advice import CAST_THE_INPUT
from frostfold.rewriting import build
from frostfold.rewriting.matchers.layers import read_layer
from frostfold.rewriting.matchers.polynomial import Polynomial, expand, factors_of, is_close, product
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule

_ROOTS = (aten.mul, aten.div, aten.add)
_TANH_GAIN = math.sqrt(2 / math.pi)


def _argument_is(g: Rewriter, argument: Node, x: Node, expected: Polynomial) -> bool:
    return is_close({(x,): 1.0} if argument is x else expand(g, argument, depth=1), expected)


def clamped(g: Rewriter, node: Node) -> tuple[Node, float, float] | None:
    """The input and bounds of `relu6`, `hardtanh` or `clamp`, or of two of them in a row."""
    if g.op(node) is aten.relu6:
        return operand(node), 0.0, 6.0
    if g.op(node) not in (aten.hardtanh, aten.clamp):
        return None
    bounds = [value for name, value in arguments(node).items() if name != "self"]
    if any(isinstance(bound, Node) for bound in bounds):
        return None
    low, high = (limit if bound is None else bound for bound, limit in zip(bounds, (-math.inf, math.inf), strict=True))
    inner = clamped(g, operand(node)) if g.private_op(operand(node)) else None
    if inner and max(low, inner[1]) <= min(high, inner[2]):
        return inner[0], max(low, inner[1]), min(high, inner[2])
    return (operand(node), low, high) if low <= high else None


def _gated(g: Rewriter, node: Node) -> list[tuple[Polynomial, Node, Node]]:
    """`node` as a polynomial in two values, with each way of calling one of them x and the other its gate."""
    polynomial = expand(g, node)
    factors = factors_of(polynomial)
    if len(factors) != 2 or not all(
        is_tensor(f) and (shape(f), dtype(f)) == (shape(node), dtype(node)) for f in factors
    ):
        return []
    return [(polynomial, x, gate) for x, gate in (factors, factors[::-1]) if g.private_op(gate)]


def _activation(g: Rewriter, op: Any, x: Node, **options: str) -> Node:
    if g.sure_dtypes.certainty(x) is Certainty.UNKNOWN:
        raise Refusal("the formula also takes integers, and the single op does not", CAST_THE_INPUT)
    return g.call(op, x, **options)


def _as_gelu(g: Rewriter, polynomial: Polynomial, x: Node, gate: Node) -> Node | None:
    """x (1 + erf(x / sqrt 2)) / 2, or the same with its approximation by tanh."""
    if not is_close(polynomial, {(x,): 0.5, product(x, gate): 0.5}):
        return None
    if g.op(gate) is aten.erf and _argument_is(g, operand(gate), x, {(x,): math.sqrt(0.5)}):
        return _activation(g, aten.gelu.default, x)
    cubic: Polynomial = {(x,): _TANH_GAIN, (x, x, x): _TANH_GAIN * 0.044715}
    if g.op(gate) is aten.tanh and _argument_is(g, operand(gate), x, cubic):
        return _activation(g, aten.gelu.default, x, approximate="tanh")
    return None


def _as_silu(g: Rewriter, polynomial: Polynomial, x: Node, gate: Node) -> Node | None:
    """x sigmoid(x). Also x sigmoid(k x) = silu(k x) / k after a layer, where both scales then fold."""
    if g.op(gate) is not aten.sigmoid or polynomial != {product(x, gate): 1.0}:
        return None
    if operand(gate) is x:
        return _activation(g, aten.silu.default, x)
    inner = expand(g, operand(gate), depth=1)
    if inner.keys() != {(x,)} or read_layer(g, x) is None or len(x.users) != 2:
        return None
    k = inner[x,]
    return build.multiply(g, g.call(aten.silu.default, build.multiply(g, x, k)), 1 / k) if 0.1 < k < 10 else None


def _as_hardswish(g: Rewriter, polynomial: Polynomial, x: Node, gate: Node) -> Node | None:
    """x hardsigmoid(x), or x clamp(x + 3, 0, 6) / 6."""
    both = product(x, gate)
    if g.op(gate) is aten.hardsigmoid and polynomial == {both: 1.0} and operand(gate) is x:
        return g.call(aten.hardswish.default, x)
    if _shifted_by_three(g, gate) is x and is_close(polynomial, {both: 1 / 6}):
        return _activation(g, aten.hardswish.default, x)
    return None


@rule("recognize-activation", _ROOTS, exact=False)
def recognize_gated(g: Rewriter, node: Node) -> Replacement:
    for reading in _gated(g, node):
        for recognize in (_as_gelu, _as_silu, _as_hardswish):
            if result := recognize(g, *reading):
                return result
    return None


def _shifted_by_three(g: Rewriter, node: Node) -> Node | None:
    """The x in clamp(x + 3, 0, 6)."""
    clamp = clamped(g, node)
    if clamp is None or clamp[1:] != (0, 6) or g.private_op(clamp[0]) is not aten.add:
        return None
    given = arguments(clamp[0])
    same_dtype = is_tensor(given["self"]) and dtype(given["self"]) == dtype(node)
    return given["self"] if g.scalar(given["other"]) == 3 and given["alpha"] == 1 and same_dtype else None


@rule("recognize-activation", (aten.mul, aten.div), exact=False)
def recognize_hardsigmoid(g: Rewriter, node: Node) -> Replacement:
    polynomial = expand(g, node)
    gates = factors_of(polynomial)
    if len(gates) != 1 or not is_close(polynomial, {(gates[0],): 1 / 6}) or not g.private_op(gates[0]):
        return None
    x = _shifted_by_three(g, gates[0])
    return None if x is None else _activation(g, aten.hardsigmoid.default, x)


RULES = (recognize_gated, recognize_hardsigmoid)
