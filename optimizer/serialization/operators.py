"""Finds the op that a graph's JSON names, and sorts a node's arguments into positional and keyword ones."""

import importlib.util
import keyword
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload

from frostfold.common.errors import UnusableInput
from frostfold.common.op_traits import TABLES
from frostfold.files.screening import Suspicious
from frostfold.graph.nodes import innermost_line

# Torch's own ops that exist only once a module is imported. Dynamo imports nearly all of those.
_LIBRARIES = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed", "export": "torch.export.custom_ops"}
_ANY_LIBRARY = "torch._dynamo"
_POSITIONAL, _KEYWORD = 1, 2


class Argument(NamedTuple):
    name: str
    value: Any
    #: How it was passed. Torch up to 2.6 did not record that.
    kind: int | None


def operator_named(target: str, stack_trace: str = "") -> Any:
    """`target` has been screened: it is under `torch.ops`, or is one of a few functions of sizes."""
    if not target.startswith("torch.ops."):
        module, _, name = target.rpartition(".")
        return getattr(importlib.import_module(module), name)
    path = target.split(".")[2:]
    namespace, name = path[:2]
    if _find(path) is None:
        importlib.import_module(_LIBRARIES.get(namespace, _ANY_LIBRARY))
    op = _find(path)
    if isinstance(op, OperatorBase):
        return op
    if op is not None:
        raise Suspicious(f"the op {target!r}")
    if advice := next((table.when_missing for table in TABLES if table.namespace == namespace), ""):
        raise UnusableInput(advice)
    if namespace in ("aten", "higher_order"):
        raise _needs_newer_torch(target)
    raise UnusableInput(f"The program uses the custom op {namespace}::{name}. {_how_to_import(namespace, stack_trace)}")


def _how_to_import(namespace: str, stack_trace: str) -> str:
    """A library's ops usually bear its name. Looking for a top-level module does not run it."""
    with suppress(ImportError, ValueError):
        if importlib.util.find_spec(namespace):
            return f"Pass --import {namespace}, if that is the module that registers it."
    caller = f" The model calls it at {line}" if (line := innermost_line(stack_trace)) else ""
    return f"Pass --import with the module or the .py file that registers it.{caller}"


def _find(path: Sequence[str]) -> Any:
    found: Any = torch.ops
    for name in path:
        found = getattr(found, name, None)
    return found


def _needs_newer_torch(what: str) -> UnusableInput:
    return UnusableInput(f"The program uses {what}, which torch {torch.__version__} lacks. Upgrade torch.")


def call_arguments(op: Any, given: Sequence[Argument]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A node's `args` and `kwargs`."""
    if isinstance(op, OpOverload):
        return _by_schema(op, given)
    takes_keywords = isinstance(op, HigherOrderOperator) or op.__module__.startswith("torch._functorch")
    args, kwargs = [], {}
    for argument in given:
        if takes_keywords and argument.name and argument.kind != _POSITIONAL:
            kwargs[argument.name] = argument.value
        else:
            args.append(argument.value)
    return tuple(args), kwargs


class _Parameter(NamedTuple):
    name: str
    default: Any
    is_required: bool
    is_keyword_only: bool


@cache
def _parameters(op: OpOverload) -> list[_Parameter]:
    return [
        _Parameter(each.name, each.default_value, not each.has_default_value(), each.kwarg_only)
        for each in op._schema.arguments
    ]


def _by_schema(op: OpOverload, given: Sequence[Argument]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters, by_name = _parameters(op), {argument.name: argument for argument in given}
    # An argument that this torch does not know cannot be dropped, since the op would compute something else.
    for name in by_name.keys() - {parameter.name for parameter in parameters}:
        if by_name[name].value is not None:
            raise _needs_newer_torch(f"the argument '{name}' of {op}")
    positional_count = 0
    for position, parameter in enumerate(parameters):
        if parameter.name in by_name:
            if _is_positional(parameter, by_name[parameter.name].kind):
                positional_count = position + 1
        elif parameter.is_required:
            raise ValueError(f"a call of {op} lacks '{parameter.name}'")
    leading, rest = parameters[:positional_count], parameters[positional_count:]
    args = tuple(by_name[each.name].value if each.name in by_name else each.default for each in leading)
    return args, {each.name: by_name[each.name].value for each in rest if each.name in by_name}


def _is_positional(parameter: _Parameter, kind: int | None) -> bool:
    if parameter.is_keyword_only:
        return False
    if keyword.iskeyword(parameter.name):  # such as `from`, which generated Python could not spell
        return True
    return kind == _POSITIONAL or (kind != _KEYWORD and parameter.is_required)
