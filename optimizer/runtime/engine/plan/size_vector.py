"""Many sizes, evaluated at once. A decoder meets a new length at every token, and has thousands that depend on it."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from frostfold.runtime.engine.plan.sizes import Polynomial, Size, evaluate, terms_of


class SizeVector:
    """A matrix of coefficients, with a row for each distinct size and a column for each product of symbols.

    Raises `OverflowError` where 64 bits might not do.
    """

    def __init__(self, sizes: Iterable[Size]) -> None:
        distinct: dict[Size, int] = {}
        self._rows = np.array([distinct.setdefault(size, len(distinct)) for size in sizes], dtype=np.intp)
        terms = [dict(terms_of(size)) for size in distinct]
        products = list(dict.fromkeys(atoms for each in terms for atoms in each))
        self._products = [Polynomial(frozenset({(atoms, 1)})) for atoms in products]
        self._largest = [max(abs(each.get(atoms, 0)) for each in terms) for atoms in products]
        coefficients = [[each.get(atoms, 0) for atoms in products] for each in terms]
        self._coefficients = np.array(coefficients, dtype=np.int64).reshape(len(terms), len(products))

    def at(self, symbols: Mapping[str, int]) -> NDArray[np.int64]:
        values = [evaluate(product, symbols) for product in self._products]
        if sum(abs(value) * largest for value, largest in zip(values, self._largest, strict=True)) >= 2**63:
            raise OverflowError
        sizes: NDArray[np.int64] = self._coefficients @ np.array(values, dtype=np.int64)
        return sizes.take(self._rows)
