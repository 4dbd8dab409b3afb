"""Replaces a symbolic size with its value, where that follows from constants: `weight[mask]`, `count.item()`."""

import math
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects, has_data_dependent_size
from frostfold.folding.evaluate import Evaluator
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import SYMBOLIC_SCALARS, expression, fake, is_tensor, subgraphs, symbols
from frostfold.graph.program import Program
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.passes.control_flow import drop_operands

NAME = "constant-size"


def resolve_constant_sizes(program: Program, journal: Journal, evaluator: Evaluator) -> None:
    """Export gives a symbol to every size that depends on data, even on the data of a weight."""
    nodes = list(program.graph.nodes)
    if not any(map(has_data_dependent_size, nodes)):
        return
    dimensions = Dimensions(program)
    if any(place.example is None for place in dimensions.dynamic):
        return  # the sizes that mix both kinds of symbol would have no example value
    constants = Constants(program, Effects(program))
    computable: set[Node] = set()
    values: dict[Any, Any] = {}
    makers = []
    for node in nodes:
        lacks_only_a_size = constants.lacks_only_a_size(node) and computable.issuperset(node.all_input_nodes)
        if not (constants.is_final(node) or lacks_only_a_size):
            continue
        computable.add(node)
        is_single = is_tensor(node) or isinstance(fake(node), SYMBOLIC_SCALARS)
        if is_single and symbols(fake(node)) - values.keys() and journal.allows(NAME, node):
            found = _bindings(fake(node), evaluator.value(node))
            if found.keys() - values.keys():
                values |= found
                makers.append(node)
    if not makers:
        return
    hints = {symbol: sympy.Integer(size) for symbol, size in dimensions.examples().items()}
    with journal.recording(NAME, makers[0], ", ".join(node.name for node in makers)):
        substitute(program, values, hints)


def _bindings(recorded: Any, real: Any) -> dict[Any, Any]:
    """The value of each symbol that stands alone for a size of the result, or for the result itself."""
    pairs = zip(recorded.shape, real.shape, strict=True) if isinstance(real, torch.Tensor) else [(recorded, real)]
    return {
        expression(size): sympy.Float(actual) if isinstance(actual, float) else sympy.Integer(actual)
        for size, actual in pairs
        if isinstance(expression(size), sympy.Symbol) and math.isfinite(actual)
    }


def substitute(program: Program, values: dict[Any, Any], hints: dict[Any, Any]) -> None:
    """Give symbols these values throughout the program. `hints` has example values for the symbols that are left."""
    _substitute_in(program, program.module, values, hints)
    ranges = {expr: limits for expr, limits in program.interface.ranges.items() if expr.xreplace(values).free_symbols}
    program.interface = replace(program.interface, ranges=ranges)


def _substitute_in(program: Program, module: GraphModule, values: dict[Any, Any], hints: dict[Any, Any]) -> None:
    def pinned(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return program.fakes.tensor(value, [*map(pinned, value.shape)], [*map(pinned, value.stride())])
        if not isinstance(value, SYMBOLIC_SCALARS) or values.keys().isdisjoint(value.node.expr.free_symbols):
            return value
        expr = value.node.expr.xreplace(values)
        if not expr.free_symbols:
            return value.node.pytype(expr)
        at_example = expr.xreplace(hints)
        return program.fakes.scalar(value, expr, None if at_example.free_symbols else value.node.pytype(at_example))

    known: dict[Node, Any] = {}
    for node in list(module.graph.nodes):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda source: known.get(source, source))
        was_symbolic = isinstance(fake(node), SYMBOLIC_SCALARS)
        if "val" in node.meta:
            node.meta["val"] = tree_map(pinned, fake(node))
        if bindings := node.meta.get("unbacked_bindings"):
            node.meta["unbacked_bindings"] = {symbol: path for symbol, path in bindings.items() if symbol not in values}
        if was_symbolic and not isinstance(fake(node), SYMBOLIC_SCALARS):
            known[node] = fake(node)
        for body in subgraphs(node):
            _substitute_in(program, body, values, hints)
        drop_operands(node, lambda operand: not isinstance(operand, Node))
    for node in reversed(known):
        if node.op != "placeholder":
            module.graph.erase_node(node)
