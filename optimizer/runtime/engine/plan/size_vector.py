"""Many sizes, evaluated at once. A decoder meets a new length at every token, and has thousands that depend on it."""

import math
import operator
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from frostfold.runtime.engine.plan.sizes import Size, terms_of, value_of_atom

_MOST = 2**63 - 1


class SizeVector:
    """A matrix of coefficients, with a row for each distinct size and a column for each product of symbols."""

    def __init__(self, sizes: Iterable[Size]) -> None:
        distinct: dict[Size, int] = {}
        self._rows = np.array([distinct.setdefault(size, len(distinct)) for size in sizes], dtype=np.intp)
        terms = [dict(terms_of(size)) for size in distinct]
        products = list(dict.fromkeys(atoms for each in terms for atoms in each))
        self._atoms = list(dict.fromkeys(atom for atoms in products for atom in atoms))
        self._products = [list(map(self._atoms.index, atoms)) for atoms in products]
        self._largest = [max(abs(each.get(atoms, 0)) for each in terms) for atoms in products]
        # One that does not fit is never used, since `at` raises.
        coefficients = [[max(-_MOST, min(each.get(atoms, 0), _MOST)) for atoms in products] for each in terms]
        self._coefficients = np.array(coefficients, dtype=np.int64).reshape(len(terms), len(products))

    def at(self, symbols: Mapping[str, int]) -> NDArray[np.int64]:
        """Raises `OverflowError` where 64 bits might not do."""
        atoms = [value_of_atom(atom, symbols) for atom in self._atoms]
        values = [math.prod(map(atoms.__getitem__, factors)) for factors in self._products]
        if sum(map(operator.mul, map(abs, values), self._largest)) > _MOST:
            raise OverflowError
        sizes: NDArray[np.int64] = self._coefficients.dot(np.array(values, dtype=np.int64))
        return sizes.take(self._rows)
