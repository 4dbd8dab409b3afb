"""A program's calling convention: flattens a call's arguments and refuses those that it was not exported for."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_unflatten

from frostfold.common.errors import InputRejected, first_line
from frostfold.graph import pytrees
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import fake
from frostfold.graph.program import Program

_MOST_REMEMBERED = 4096


@cache
def _guard_names() -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP  # here, since it is slow and few programs need it

    return {**SYMPY_INTERP, "math": math, "inf": math.inf, "torch": torch}


class CallingConvention:
    """How a program's arguments nest, and which sizes and values it accepts. Torch checks no dtypes, nor does this."""

    def __init__(self, program: Program) -> None:
        self._interface = interface = program.interface
        self._dimensions = Dimensions(program)
        self._expected = [(node.name, fake(node)) for node in program.user_inputs]
        self._in_spec = pytrees.decode(interface.in_spec)
        self.out_spec = pytrees.decode(interface.out_spec)
        positional, by_keyword = self._in_spec.children()
        names = interface.argument_names or [f"arg_{index}" for index in range(positional.num_children)]
        self.positional_names = names[: positional.num_children]
        specs = (*positional.children(), *by_keyword.children())
        #: Each argument's structure, or None for one that is a single value.
        self._arguments: dict[str, TreeSpec | None] = {
            name: None if spec.is_leaf() else spec
            for name, spec in zip([*self.positional_names, *by_keyword.context], specs, strict=True)
        }
        # Guards from a file have been screened: they are arithmetic on the inputs' sizes.
        self._guards = [(guard, compile(guard, "<guard>", "eval")) for guard in interface.guards]
        self._guards_read_strides = any("stride" in guard or "offset" in guard for guard in interface.guards)
        self._accepted: set[Hashable] = set()

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.positional_names, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
            expected = (name if name in self.positional_names else f"{name}=..." for name in self._arguments)
            raise InputRejected(f"The program is called as ({', '.join(expected)}).")
        flat = []
        for name, spec in self._arguments.items():
            try:
                flat += [given[name]] if spec is None else spec.flatten_up_to(given[name])
            except ValueError as error:
                raise InputRejected(f"{name} is not nested as it was for export: {error}") from error
        return flat

    def unflatten_inputs(self, flat: Sequence[Any], *, builtin_only: bool = False) -> Any:
        spec = pytrees.decode(self._interface.in_spec, builtin_only=True) if builtin_only else self._in_spec
        return tree_unflatten(flat, spec)

    def accepts(self, flat: Sequence[Any]) -> bool:
        try:
            self.check(flat)
        except InputRejected:
            return False
        return True

    def check(self, flat: Sequence[Any]) -> None:
        """The verdict depends only on shapes and plain values, so a call like an earlier one costs one look-up."""
        key = tuple([value.shape if isinstance(value, torch.Tensor) else repr(value) for value in flat])
        if key in self._accepted:
            return
        self._check_values(flat)
        self._check_guards(flat)
        if len(self._accepted) < _MOST_REMEMBERED and not self._guards_read_strides:
            self._accepted.add(key)

    def blame_dtypes(self, flat: Sequence[Any], error: Exception) -> None:
        """For a call that failed: raises `InputRejected` if an input has another dtype than the example's."""
        others = [
            f"{name} is {value.dtype}, and was {expected.dtype} at export"
            for (name, expected), value in zip(self._expected, flat, strict=True)
            if isinstance(expected, torch.Tensor) and value.dtype != expected.dtype
        ]
        if others:
            raise InputRejected(f"{'; '.join(others)}. The program fails on it: {first_line(error)}") from error

    def _check_values(self, flat: Sequence[Any]) -> None:
        for (name, expected), value in zip(self._expected, flat, strict=True):
            if isinstance(expected, torch.Tensor):
                if not isinstance(value, torch.Tensor) or value.dim() != expected.dim():
                    raise InputRejected(f"{name} must be a tensor of {expected.dim()} dimensions.")
            elif isinstance(expected, torch.SymInt):
                if not isinstance(value, int):
                    raise InputRejected(f"{name} must be an int.")
            elif isinstance(value, torch.Tensor) or (value != expected and repr(value) != repr(expected)):
                raise InputRejected(f"{name} was fixed at {expected!r} by the export.")
        values: dict[Any, int] = {}
        dimensions = self._dimensions
        for place in (*dimensions.dynamic, *(place for place in dimensions.places if isinstance(place.size, int))):
            actual = flat[place.position] if place.axis is None else flat[place.position].shape[place.axis]
            dimensions.bind(place.size, actual, values, place.name)

    def _check_guards(self, flat: Sequence[Any]) -> None:
        if not self._guards:
            return
        args, kwargs = self.unflatten_inputs(flat)
        scope = dict(zip(self.positional_names, args, strict=True), **kwargs)
        # Guards know the members of *args and **kwargs by index and key, where the signature has a name for each.
        for name, value in zip(self.positional_names, args, strict=True):
            group, _, index = name.rpartition("_")
            if index.isdigit() and group not in self._arguments:
                scope.setdefault(group, {})[int(index)] = value
        scope = {"flat_args": flat, "args": args, "kwargs": kwargs} | scope
        for text, guard in self._guards:
            try:
                holds = eval(guard, _guard_names() | {"L": scope})
            except (LookupError, AttributeError, NameError, ZeroDivisionError) as error:
                raise InputRejected(f"The guard {text} cannot be evaluated: {error!r}") from error
            if not holds:
                raise InputRejected(f"Guard failed: {text}")
