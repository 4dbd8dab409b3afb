"""Sizes that are not known until a call, as polynomials. Equal products compare equal, however they were formed."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

#: An int or a `Polynomial`. While a kernel is emitted, a `Value` stands for the polynomial.
Size = Any

_FUNCTIONS: dict[str, Callable[..., int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


class Unsupported(Exception):
    """The engine leaves this op to torch. The message says why."""


@dataclass(frozen=True)
class Symbol:
    """A dynamic dimension, and its size at export."""

    name: str
    example: int


@dataclass(frozen=True)
class _Call:
    function: str
    operands: tuple[Size, ...]


_Monomial = tuple[Symbol | _Call, ...]


@dataclass(frozen=True)
class Polynomial:
    """Never a constant: arithmetic gives an int for that."""

    terms: frozenset[tuple[_Monomial, int]]

    @classmethod
    def of(cls, atom: Symbol | _Call) -> Polynomial:
        return cls(frozenset({((atom,), 1)}))

    def __add__(self, other: Size) -> Size:
        return _collected([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        return _collected(
            (tuple(sorted(left + right, key=hash)), one * another)
            for left, one in self.terms
            for right, another in terms_of(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if isinstance(other, int) and all(factor % other == 0 for atoms, factor in self.terms if atoms):
            return _collected((atoms, factor // other) for atoms, factor in self.terms)
        return Polynomial.of(_Call("floordiv", (self, other)))

    def __rfloordiv__(self, other: int) -> Size:
        return Polynomial.of(_Call("floordiv", (other, self)))

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other


def terms_of(size: Size) -> Iterable[tuple[_Monomial, int]]:
    return size.terms if isinstance(size, Polynomial) else [((), size)]


def _collected(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    sums: Counter[_Monomial] = Counter()
    for atoms, factor in terms:
        sums[atoms] += factor
    kept = frozenset((atoms, factor) for atoms, factor in sums.items() if factor)
    return Polynomial(kept) if any(atoms for atoms, _ in kept) else sums[()]


def least(*sizes: Size) -> Size:
    return min(sizes) if is_static(*sizes) else Polynomial.of(_Call("min", sizes))


def greatest(*sizes: Size) -> Size:
    return max(sizes) if is_static(*sizes) else Polynomial.of(_Call("max", sizes))


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def round_up(size: Size, step: int) -> Size:
    return (size + step - 1) // step * step


def evaluate(size: Size, values: Mapping[str, int] | None = None) -> int:
    """At the example's sizes, unless `values` gives each symbol's."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(value_of_atom(atom, values) for atom in atoms) for atoms, factor in size.terms)


def value_of_atom(atom: Symbol | _Call, values: Mapping[str, int] | None) -> int:
    if isinstance(atom, Symbol):
        return atom.example if values is None else values[atom.name]
    return _FUNCTIONS[atom.function](*(evaluate(operand, values) for operand in atom.operands))


def symbols_in(sizes: Iterable[Size]) -> set[str]:
    atoms = {atom for size in sizes for product, _ in terms_of(size) for atom in product}
    return set().union(*({atom.name} if isinstance(atom, Symbol) else symbols_in(atom.operands) for atom in atoms))


def from_sympy(expression: Any, symbols: Mapping[str, Symbol]) -> Size:
    """Goes by the names of sympy's classes, so that a static program need not import it."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol and expression.name in symbols:
        return Polynomial.of(symbols[expression.name])
    operands = [from_sympy(operand, symbols) for operand in expression.args]
    match type(expression).__name__:
        case "Add":
            return sum(operands)
        case "Mul":
            return math.prod(operands)
        case "Pow" if operands[1] in range(1, 5):
            return math.prod([operands[0]] * operands[1])
        case "FloorDiv" | "CleanDiv":
            return operands[0] // operands[1]
        case "Mod" | "PythonMod":
            return operands[0] - operands[0] // operands[1] * operands[1]
        case "Min":
            return least(*operands)
        case "Max":
            return greatest(*operands)
    raise Unsupported("a size does not follow from the inputs' sizes")
