"""Torch's schema objects to and from JSON. Torch's own parser is slow, and checks no types."""

import dataclasses
import enum
import math
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

from torch._export.serde import schema
from torch._export.serde.union import _Union

from frostfold.common.errors import UnusableInput
from frostfold.files.layout import text

Parser = Callable[[Any], Any]


@cache
def parser(kind: Any) -> Parser:
    """Text has been screened, so nothing else may stand in its place: sympy would run a string inside a list."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return lambda data: None if data is None else parser(parameters[0])(data)
    if origin is list:
        return lambda data: list(map(parser(parameters[0]), _listed(data)))
    if origin is dict:
        return lambda data: dict(zip(data, map(parser(parameters[1]), data.values()), strict=True))
    if kind is str:
        return text
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return float if kind is float else _whole_number
    hints = typing.get_type_hints(kind, vars(schema))
    if issubclass(kind, _Union):
        return _union_parser(kind, hints)
    return lambda data: kind(**{name: parser(hints[name])(data[name]) for name in hints if name in data})


def _listed(data: Any) -> list[Any]:
    if not isinstance(data, list):
        raise TypeError(f"a {type(data).__name__} stands where a list belongs")
    return data


def _whole_number(data: Any) -> int:
    if not isinstance(data, int):
        raise TypeError(f"a {type(data).__name__} stands where a whole number belongs")
    return data


def _union_parser(kind: Any, hints: dict[str, Any]) -> Parser:
    blanks = {name: vars(kind.create(**{name: False})) for name in hints if not name.startswith("_")}

    def parse(data: Any) -> Any:
        ((name, value),) = data.items()
        if name not in blanks:
            raise UnusableInput(f"The program has a kind of value ({name}) that needs a newer torch.")
        union = object.__new__(kind)
        union.__dict__ = blanks[name] | {name: parser(hints[name])(value)}
        return union

    return parse


def to_json(item: Any) -> Any:
    kind = type(item)
    if kind in (str, int, bool, types.NoneType):
        return item
    if issubclass(kind, _Union):
        fields = object.__getattribute__(item, "__dict__")  # a union checks every other way of reading it
        name = str(fields["_type"])
        return {name: to_json(fields[name])}
    if issubclass(kind, (list, tuple)):
        return list(map(to_json, item))
    if issubclass(kind, enum.Enum):
        return item.value
    if issubclass(kind, float):
        return item if math.isfinite(item) else {"inf": "Infinity", "-inf": "-Infinity"}.get(repr(item), "NaN")
    if issubclass(kind, (str, int)):
        return item
    return {name: to_json(value) for name, value in (item if issubclass(kind, dict) else vars(item)).items()}
