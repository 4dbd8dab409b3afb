"""Reads elementwise arithmetic as a polynomial, so that a formula is recognised however it was written."""

import math
from collections import defaultdict
from typing import Any

from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, is_tensor
from frostfold.rewriting.rewriter import Rewriter

#: The coefficient of each product of values. The factors are sorted by name.
Polynomial = dict[tuple[Node, ...], float]

_DEEPEST, _MOST_TERMS = 6, 8
# Constants such as sqrt(2 / pi) are typed to between seven and seventeen digits.
_TYPED_PRECISION = 1e-6


def product(*factors: Node) -> tuple[Node, ...]:
    return tuple(sorted(factors, key=lambda factor: factor.name))


def is_close(actual: Polynomial, expected: Polynomial) -> bool:
    return actual.keys() == expected.keys() and all(
        math.isclose(actual[term], expected[term], rel_tol=_TYPED_PRECISION) for term in expected
    )


def factors_of(polynomial: Polynomial) -> list[Node]:
    return list(dict.fromkeys(factor for term in polynomial for factor in term))


def expand(g: Rewriter, value: Any, depth: int = 0) -> Polynomial:
    """Below the top, a value that has other readers is left as a factor."""
    if (number := g.scalar(value)) is not None:
        return {(): number}
    op = g.private_op(value) if depth else g.op(value)
    whole: Polynomial = {(value,): 1.0}
    if depth > _DEEPEST or op is None or not is_tensor(value) or not dtype(value).is_floating_point:
        return whole
    if op not in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.pow, aten.square):
        return whole
    given = arguments(value)
    left = expand(g, given["self"], depth + 1)
    if op in (aten.pow, aten.square):
        power = g.scalar(given.get("exponent", 2))
        result = whole if power not in (2, 3) else _times(left, left if power == 2 else _times(left, left))
    elif op is aten.neg:
        result = _times(left, {(): -1.0})
    elif op is aten.div:
        divisor = g.scalar(given["other"])
        result = _times(left, {(): 1 / divisor}) if divisor and not given.get("rounding_mode") else whole
    elif op is aten.mul:
        result = _times(left, expand(g, given["other"], depth + 1))
    elif (alpha := g.scalar(given["alpha"])) is None:
        result = whole
    else:
        right = expand(g, given["other"], depth + 1)
        first, second = (right, left) if op is aten.rsub else (left, right)
        result = defaultdict(float, first)
        for term, coefficient in second.items():
            result[term] += coefficient * (alpha if op is aten.add else -alpha)
    return dict(result) if len(result) <= _MOST_TERMS else whole


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for first, a in left.items():
        for second, b in right.items():
            result[product(*first, *second)] += a * b
    return dict(result)
