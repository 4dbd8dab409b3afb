"""`--pin`: gives a dynamic dimension one size, so that what depends on it can fold."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from frostfold.analysis.shapes import doubtful_shapes
from frostfold.common.errors import InputRejected, UnusableInput, suggestion
from frostfold.graph.calling import CallingConvention
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import SYMBOLIC_SCALARS, example, fake, subgraphs
from frostfold.graph.program import Program
from frostfold.graph.sample_inputs import InputMaker
from frostfold.rewriting.passes.control_flow import drop_operands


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
    _substitute(program, program.module, exact, {symbol: sympy.Integer(size) for symbol, size in sizes.items()})
    ranges = {expr: limits for expr, limits in program.interface.ranges.items() if expr.xreplace(exact).free_symbols}
    program.interface = replace(program.interface, ranges=ranges, example=sample, stored_example=None)


def _substitute(program: Program, module: GraphModule, values: dict[Any, Any], hints: dict[Any, Any]) -> None:
    def pinned(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return program.fakes.tensor(value, [*map(pinned, value.shape)], [*map(pinned, value.stride())])
        if not isinstance(value, SYMBOLIC_SCALARS) or values.keys().isdisjoint(value.node.expr.free_symbols):
            return value
        expr = value.node.expr.xreplace(values)
        if not expr.free_symbols:
            return value.node.pytype(expr)
        hint = None if example(value) is None else value.node.pytype(expr.xreplace(hints))
        return program.fakes.scalar(value, expr, hint)

    known: dict[Node, Any] = {}
    for node in list(module.graph.nodes):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda source: known.get(source, source))
        was_symbolic = isinstance(fake(node), SYMBOLIC_SCALARS)
        if "val" in node.meta:
            node.meta["val"] = tree_map(pinned, fake(node))
        if was_symbolic and not isinstance(fake(node), SYMBOLIC_SCALARS):
            known[node] = fake(node)
        for body in subgraphs(node):
            _substitute(program, body, values, hints)
        drop_operands(node, lambda operand: not isinstance(operand, Node))
    for node in reversed(known):
        if node.op != "placeholder":
            module.graph.erase_node(node)
