"""The dynamic dimensions of a program's inputs, and the sizes that they admit."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from frostfold.common.errors import InputRejected, UnusableInput
from frostfold.graph.nodes import Size, example, expression, fake
from frostfold.graph.program import Program


@dataclass(frozen=True)
class Place:
    """One dimension of an input, or an input that is itself a dynamic int, which has no `axis`."""

    name: str
    position: int
    axis: int | None
    size: Size
    example: int | None


def _as_numbers(low: Any, high: Any) -> tuple[int, float]:
    return int(low) if low.is_Integer else 0, int(high) if high.is_Integer else math.inf


class Dimensions:
    """Every size of a program's inputs. `dynamic` has those that can vary, and `symbols` the symbols in them."""

    def __init__(self, program: Program) -> None:
        self._limits = {size: _as_numbers(span.lower, span.upper) for size, span in program.interface.ranges.items()}
        self.places: list[Place] = []
        for position, node in enumerate(program.user_inputs):
            value = fake(node)
            if isinstance(value, torch.SymInt):
                self.places.append(Place(node.name, position, None, expression(value), example(value)))
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                self.places.append(Place(f"{node.name}.{axis}", position, axis, expression(size), example(size)))
        # Plain symbols come first, so that sizes derived from them are checked rather than solved.
        self.dynamic = sorted(
            (place for place in self.places if not isinstance(place.size, int)),
            key=lambda place: not place.size.is_Symbol,
        )
        self.symbols = list(
            dict.fromkeys(s for place in self.dynamic for s in sorted(place.size.free_symbols, key=str))
        )

    def examples(self) -> dict[Any, int]:
        """The value that each symbol had at export."""
        values: dict[Any, int] = {}
        for place in self.dynamic:
            if place.example is None:
                raise UnusableInput(
                    f"The export recorded no example size for {place.name}. Export it with a plain Dim."
                )
            self._solve(place.size, place.example, values)
        return values

    def how_to_pin(self, symbols: Collection[Any]) -> str:
        """Advice that names a dimension for each of these symbols, at the example's size."""
        places = {symbol: place for place in reversed(self.dynamic) for symbol in place.size.free_symbols}
        wanted = (places[symbol] for symbol in self.symbols if symbol in symbols)
        flags = " ".join(f"--pin {place.name}={place.example or 'N'}" for place in wanted)
        return f"If the size never changes, pass {flags or '--pin DIM=N'}."

    def limits(self, size: Size) -> tuple[int, float]:
        return self._limits.get(size, (0, math.inf))

    def bind(self, size: Size, actual: int, values: dict[Any, int], name: str) -> None:
        """Record in `values` what an actual size says about the symbols, or raise if the program does not admit it."""
        expected = size
        if not isinstance(size, int):
            if size.is_Symbol:  # without sympy, which is slow
                expected = values.setdefault(size, actual)
            else:
                self._solve(size, actual, values)
                expected = size.xreplace(values)
            low, high = self.limits(size)
            # Like torch, which exports for sizes from 2 up and accepts 0 and 1 as well.
            if actual > high or (actual < low and low > 2):
                raise InputRejected(f"{name} must be between {low} and {high}, not {actual}.")
        if expected != actual:
            raise InputRejected(f"{name} must be {expected}, not {actual}.")

    @staticmethod
    def _solve(size: Size, actual: int, values: dict[Any, int]) -> None:
        """Adds the value of the one unknown symbol in `size`, if there is one. Derived dimensions are linear in it."""
        unknown = size.free_symbols - values.keys()
        if len(unknown) == 1:
            symbol = unknown.pop()
            offset, at_one = (int(size.xreplace(values | {symbol: value})) for value in (0, 1))
            if at_one != offset and (actual - offset) % (at_one - offset) == 0:
                values[symbol] = (actual - offset) // (at_one - offset)
