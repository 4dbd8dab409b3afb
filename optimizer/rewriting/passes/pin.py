"""`--pin`: gives a dynamic dimension one size, so that what depends on it can fold."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy

from frostfold.analysis.shapes import doubtful_shapes
from frostfold.common.errors import InputRejected, UnusableInput, suggestion
from frostfold.graph.calling import CallingConvention
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import InputMaker
from frostfold.rewriting.passes.known_sizes import substitute


def resolve_pins(program: Program, pins: Mapping[str, int]) -> dict[Any, int]:
    """The value of each symbol, from sizes given by `input.axis` or by symbol."""
    dimensions = Dimensions(program)
    named = {place.name: place.size for place in dimensions.dynamic} | {str(s): s for s in dimensions.symbols}
    values: dict[Any, int] = {}
    for typed, wanted in pins.items():
        name = re.sub(r"(?:\.shape|\.size\(\))?[\[:](\d+)\]?$", r".\1", typed)
        if name not in named:
            choices = ", ".join(place.name for place in dimensions.dynamic)
            known = f"The dynamic dimensions are {choices}." if choices else "The program has no dynamic dimension."
            raise UnusableInput(f"--pin: there is no dimension '{typed}'.{suggestion(name, named)} {known}")
        try:
            dimensions.bind(named[name], wanted, values, name)
        except InputRejected as error:
            raise UnusableInput(f"--pin {typed}={wanted}: {error}") from error
    return values


def pin(program: Program, values: dict[Any, int]) -> None:
    """Give these symbols their values, and resize the example to match."""
    maker, calling = InputMaker(program), CallingConvention(program)
    sizes = maker.sizes_near(values)
    if sizes is None:
        raise UnusableInput("--pin: the program's guards reject these sizes.")
    had_example = program.interface.example is not None or program.interface.stored_example
    sample = calling.unflatten_inputs(maker.resized(sizes), builtin_only=True) if had_example else None
    if min(values.values()) < 2 and (doubtful := doubtful_shapes(program)):
        raise UnusableInput(
            f"--pin: at a size of 1, '{doubtful[0].name}' has another shape than the export recorded. "
            "Export the model at that size instead."
        )
    exact = {symbol: sympy.Integer(value) for symbol, value in values.items()}
    substitute(program, exact, {symbol: sympy.Integer(size) for symbol, size in sizes.items()})
    program.interface = replace(program.interface, example=sample, stored_example=None)
