"""The symbolic sizes of a graph's JSON. This imports sympy, so only a dynamic program imports it."""

import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils._traceback import CapturedTraceback

from frostfold.files.layout import checked, text
from frostfold.graph.nodes import aten, fake

#: Torch's functions of sizes, which go before sympy's of the same name. Stock torch reads `Max` and `Min` as sympy's.
_FUNCTIONS = {
    name: kind
    for name, kind in vars(functions).items()
    if isinstance(kind, sympy.FunctionClass) and kind.__module__ == functions.__name__ and name not in ("Max", "Min")
}


class Symbols:
    """Parses size expressions, and tells a `ShapeEnv` their example values and ranges as it meets them.

    A symbol is unbacked if its value depends on data. Torch wants to know the node that first yields each of those.
    """

    def __init__(self, shape_env: Any, ranges: Mapping[str, Any]) -> None:
        self._shape_env = shape_env
        self._ranges = {
            name: ValueRanges(_bound(limits["min_val"], -int_oo), _bound(limits["max_val"], int_oo))
            for name, limits in ranges.items()
        }
        #: Each expression and each part of one, by the name that `ranges` has for it.
        self._known: dict[str, Any] = {}
        self._parsed: dict[str, Any] = {}
        self._new_unbacked: set[Any] = set()
        # Symbols that are made later must not take the names of these.
        shape_env.unbacked_symint_counter = _first_free_number("u", ranges)
        shape_env.unbacked_symfloat_counter = _first_free_number("zuf", ranges)

    def ranges(self) -> dict[Any, Any]:
        """The range of each expression that the graph uses."""
        return {self._known[name]: limits for name, limits in self._ranges.items() if name in self._known}

    def scalar(self, stored: Any, kind: type) -> Any:
        """A `SymInt`, `SymFloat` or `SymBool`, as `kind` is int, float or bool."""
        source = text(stored["expr_str"])
        if source not in self._parsed:
            self._parsed[source] = self._declare(sympy.sympify(source, locals=_FUNCTIONS | self._known))
        expression = self._parsed[source]
        if kind is bool:
            return self._shape_env.create_symboolnode(expression)
        hint = None
        if stored.get("hint") is not None:
            hint = checked(stored["hint"]["as_int"], int) if kind is int else float(stored["hint"]["as_float"])
            if not _is_literal(expression) and expression not in self._shape_env.backed_var_to_val:
                self._shape_env.add_backed_var_to_val(expression, hint)
        create = self._shape_env.create_symintnode if kind is int else self._shape_env.create_symfloatnode
        return create(expression, hint=hint)

    def _declare(self, expression: Any) -> Any:
        if _is_literal(expression):
            return expression
        name = str(expression)
        if name not in self._known:
            for part in expression.args:
                self._declare(part)
            self._known[name] = expression
            if name in self._ranges:
                limits = self._ranges[name]
                self._shape_env.constrain_symbol_range(expression, limits.lower, limits.upper)
            if expression.is_Symbol:
                self._shape_env.var_to_stack[expression] = CapturedTraceback.extract()
                if symbol_is_type(expression, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)):
                    self._new_unbacked.add(expression)
        return self._known[name]

    def take_new_unbacked(self) -> set[Any]:
        """The unbacked symbols that were first met since the last call."""
        new, self._new_unbacked = self._new_unbacked, set()
        return new

    def learn_from(self, node: Node) -> None:
        """What a check in the graph asserts about sizes holds for the nodes after it."""
        subject = fake(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
        if node.target is aten._assert_scalar.default and isinstance(subject, torch.SymBool):
            self._shape_env.guard_or_defer_runtime_assert(subject.node.expr, "", node)
        elif node.target is aten.sym_constrain_range_for_size.default and isinstance(subject, torch.SymInt):
            self._shape_env._constrain_range_for_size(subject.node.expr)

    def bind(self, graph: Graph, unbound: set[Any]) -> None:
        """Notes on each node which of these symbols it yields first."""
        for node in graph.nodes:
            if unbound and fake(node) is not None:
                bindings = symbolic_shapes._free_unbacked_symbols_with_path(
                    fake(node), (), shape_env=self._shape_env, pending=unbound, simplify=True
                )
                if bindings:
                    node.meta["unbacked_bindings"] = bindings


def _is_literal(expression: Any) -> bool:
    return bool(expression.is_Integer or expression.is_Float or expression.is_Boolean)


def _bound(limit: Any, unbounded: Any) -> Any:
    return unbounded if limit is None else checked(limit, int)


def _first_free_number(prefix: str, names: Mapping[str, Any]) -> int:
    numbers = (int(match[1]) for name in names if (match := re.fullmatch(rf"{prefix}(\d+)", name)))
    return max(numbers, default=-1) + 1
