"""A program's guards: Python expressions on its inputs' sizes, which reach each input by its path in the arguments."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import TreeSpec

from frostfold.common.errors import InputRejected
from frostfold.graph import pytrees
from frostfold.graph.program import Interface


@dataclass
class _Branch:
    """An object among the arguments. A child is a branch, or the position of a flat input."""

    children: dict[Any, "_Branch | int"] = field(default_factory=dict)
    #: If its structure names no fields: what torch called each child's first input, less the name of this object.
    hints: dict[str, "_Branch | int"] = field(default_factory=dict)

    def child(self, key: Any) -> "_Branch | int":
        if key in self.children:
            return self.children[key]
        field_name = re.compile(rf"{re.escape(str(key).lower().strip('_'))}(_|$)")
        fitting = [child for hint, child in self.hints.items() if field_name.match(hint)]
        if len(fitting) != 1:
            raise KeyError(key)
        return fitting[0]


class Guards:
    """A path is that of torch's pytrees, which the object itself need not support: a cache has no `[0]`.

    So each path is replaced with its input's position, once. Guards from a file have been screened.
    """

    def __init__(
        self, interface: Interface, arguments: Mapping[str, TreeSpec], positional: list[str], input_names: list[str]
    ) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP  # slow to import, and few programs need it

        self._namedtuple_fields, self._input_names = interface.namedtuple_fields, input_names
        paths = _PathReplacer(self._scope(arguments, positional))
        names = {**SYMPY_INTERP, "math": math, "inf": math.inf, "torch": torch}
        self._tests = []
        for text in interface.guards:
            try:
                body = paths.visit(ast.parse(text, mode="eval"))
            except LookupError as error:
                raise InputRejected(f"The guard {text} cannot be evaluated: no input has the field {error}.") from error
            self._tests.append((text, eval(f"lambda flat: {ast.unparse(body)}", names)))

    def check(self, flat: Sequence[Any]) -> None:
        for text, test in self._tests:
            try:
                holds = test(flat)
            except (LookupError, AttributeError, NameError, ZeroDivisionError) as error:
                raise InputRejected(f"The guard {text} cannot be evaluated: {error!r}") from error
            if not holds:
                raise InputRejected(f"Guard failed: {text}")

    def _scope(self, arguments: Mapping[str, TreeSpec], positional: list[str]) -> _Branch:
        """What guards call `L`."""
        named: dict[str, _Branch | int] = {}
        start = 0
        for name, spec in arguments.items():
            named[name] = self._branch(spec, start, name.lower())
            start += spec.num_leaves
        groups = {
            "flat_args": _Branch({position: position for position in range(start)}),
            "args": _Branch(dict(enumerate(named[name] for name in positional))),
            "kwargs": _Branch({name: child for name, child in named.items() if name not in positional}),
        }
        # Guards know the members of *args by index, where the signature has a name for each.
        members: dict[str, _Branch] = {}
        for name in positional:
            group, _, index = name.rpartition("_")
            if index.isdigit():
                members.setdefault(group, _Branch()).children[int(index)] = named[name]
        return _Branch({**groups, **members, **named})

    def _branch(self, spec: TreeSpec, start: int, name: str) -> _Branch | int:
        if spec.is_leaf():
            return start
        branch, keys = _Branch(), self._keys(spec)
        for position, child_spec in enumerate(spec.children()):
            hint = self._input_names[start].removeprefix(name).lstrip("_") if child_spec.num_leaves else ""
            key = str(keys[position]) if keys else hint.partition("_")[0]
            child = self._branch(child_spec, start, f"{name}_{key.lower()}")
            branch.children.setdefault(position, child)
            if keys:
                branch.children[keys[position]] = child
            else:
                branch.hints[hint] = child
            start += child_spec.num_leaves
        return branch

    def _keys(self, spec: TreeSpec) -> list[Any] | None:
        if spec.type is pytrees.Parts and spec.context[0] == "collections.namedtuple":
            return self._namedtuple_fields.get(spec.context[1])
        return pytrees.keys_of(spec)


class _PathReplacer(ast.NodeTransformer):
    """Turns `L['cache'][0].size()[2]` into `flat[3].size()[2]`."""

    def __init__(self, scope: _Branch) -> None:
        self._scope = scope

    def visit(self, node: ast.AST) -> Any:
        found = self._follow(node)
        return ast.Subscript(ast.Name("flat"), ast.Constant(found)) if isinstance(found, int) else super().visit(node)

    def _follow(self, node: ast.AST) -> _Branch | int | None:
        """What an expression names, if it is a path into the arguments."""
        if isinstance(node, ast.Name):
            return self._scope if node.id == "L" else None
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(owner := self._follow(node.value), _Branch):
            if isinstance(node, ast.Attribute):
                return owner.child(node.attr)
            if isinstance(node.slice, ast.Constant):
                return owner.child(node.slice.value)
        return None
