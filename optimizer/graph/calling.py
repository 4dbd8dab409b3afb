"""A program's calling convention: flattens a call's arguments and refuses those that it was not exported for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from frostfold.common.errors import InputRejected, first_line
from frostfold.graph import pytrees
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.guards import Guards
from frostfold.graph.nodes import fake
from frostfold.graph.program import Program

_MOST_REMEMBERED = 4096


class CallingConvention:
    """How a program's arguments nest, and which sizes and values it accepts. Torch checks no dtypes, nor does this."""

    def __init__(self, program: Program) -> None:
        # Without the examples, which would keep the program's file mapped.
        self._interface = interface = replace(program.interface, example=None, stored_example=None)
        self._dimensions = dimensions = Dimensions(program)
        self._places = [*dimensions.dynamic, *(place for place in dimensions.places if isinstance(place.size, int))]
        self._expected = [(node.name, fake(node)) for node in program.user_inputs]
        self._in_spec = pytrees.decode(interface.in_spec)
        self.out_spec = pytrees.decode(interface.out_spec)
        positional, by_keyword = self._in_spec.children()
        names = interface.argument_names or [f"arg_{index}" for index in range(positional.num_children)]
        self.positional_names = names[: positional.num_children]
        specs = (*positional.children(), *by_keyword.children())
        self._arguments = dict(zip([*self.positional_names, *by_keyword.context], specs, strict=True))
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
                flat += pytrees.flatten(spec, given[name])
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
        if self._interface.guards:
            self._guards.check(flat)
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
        # Most sizes of a cache are one and the same, and sympy is slow.
        bound: dict[Any, int] = {}
        for place in self._places:
            actual = flat[place.position] if place.axis is None else flat[place.position].shape[place.axis]
            if bound.get(place.size) != actual:
                self._dimensions.bind(place.size, actual, values, place.name)
                bound[place.size] = actual

    @cached_property
    def _guards(self) -> Guards:
        names = [name for name, _ in self._expected]
        return Guards(self._interface, self._arguments, self.positional_names, names)
