"""Fits the user's own inputs to a program, or says why they do not fit."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostfold.common.errors import InputRejected, UnusableInput
from frostfold.common.given_inputs import SUFFIXES, GivenInputs, files_at, is_array
from frostfold.graph.calling import CallingConvention
from frostfold.graph.cases import Case
from frostfold.graph.input_files import read_input_file
from frostfold.graph.nodes import fake, is_tensor
from frostfold.graph.program import Program
from frostfold.graph.tensors import has_data, is_plain

_MOST_NAMES_SHOWN = 8


class CaseReader:
    """Inputs that are not tensors may be left out of a call, and then keep the values that they have in `example`."""

    def __init__(self, program: Program, calling: CallingConvention, example: list[Any]) -> None:
        self._nodes = program.user_inputs
        self._tensor_names = [node.name for node in self._nodes if is_tensor(node)]
        self._calling, self._example = calling, example

    def read(self, given: GivenInputs) -> list[Case]:
        return [
            case
            for label, where, content in _contents(given)
            for suffix, call in self._calls_in(content)
            for case in self._cases(label + suffix, where + suffix, call)
        ]

    def halved(self, cases: list[Case]) -> list[Case]:
        """A lone batch as two, if the program takes those."""
        if len(cases) != 1 or (rows := _batch_size(cases[0].inputs)) < 2:
            return cases
        return self._batches(cases[0], (rows + 1) // 2) or cases

    def _calls_in(self, content: Any) -> list[tuple[str, Any]]:
        """A list or tuple is the arguments of one call if it can be, and otherwise may be several calls."""
        if isinstance(content, (list, tuple)) and content and self._flatten(content) is None:
            items_are_calls = all(self._flatten(item) is not None for item in content)
            if items_are_calls or all(isinstance(item, Mapping) for item in content):
                return [(f"[{index}]", item) for index, item in enumerate(content)]
        return [("", content)]

    def _flatten(self, call: Any) -> list[Any] | None:
        """The program's flat inputs, if the call has the names or the number that it takes."""
        if is_array(call):
            call = (call,)
        if isinstance(call, Mapping):
            by_name, readings = call, [((), dict(call))]
        elif isinstance(call, (list, tuple)):
            is_flat = len(call) == len(self._tensor_names) and all(map(is_array, call))
            by_name = dict(zip(self._tensor_names, call, strict=True)) if is_flat else {}
            readings = [(tuple(call), {})]
            if len(call) == 2 and isinstance(call[0], tuple) and isinstance(call[1], dict):
                readings.append((call[0], call[1]))
        else:
            return None
        for args, kwargs in readings:
            with suppress(InputRejected):
                flat = self._calling.flatten(args, kwargs)
                if not any(isinstance(value, (list, tuple, Mapping)) for value in flat):
                    return flat
        if set(self._tensor_names) <= by_name.keys() <= {node.name for node in self._nodes}:
            return [by_name.get(node.name, usual) for node, usual in zip(self._nodes, self._example, strict=True)]
        return None

    def _cases(self, label: str, where: str, call: Any) -> list[Case]:
        flat = self._flatten(_with_tensors(call, where))
        if flat is None:
            raise UnusableInput(
                f"--inputs: {where} holds {_describe(call)}, and the program takes {self._tensor_names}."
            )
        for position, (node, value) in enumerate(zip(self._nodes, flat, strict=True)):
            if is_tensor(node):
                _require_tensor(value, fake(node).dtype, f"{node.name} in {where}")
                flat[position] = value.detach()
            elif isinstance(value, Tensor) and not value.dim():
                flat[position] = value.item()  # NumPy and safetensors store a number as an array
        case = Case(label, flat, made_up=False, is_given=True)
        try:
            self._calling.check(flat)
        except InputRejected as error:
            if several := self._batches(case, None) or self._batches(case, _batch_size(self._example)):
                return several
            raise UnusableInput(f"--inputs: in {where}, {error}") from error
        return [case]

    def _batches(self, case: Case, size: int | None) -> list[Case]:
        """The case cut along its first axis, which goes if `size` is None. Empty unless the program takes each part."""
        parts = []
        for start in range(0, _batch_size(case.inputs), size or 1):
            place, name = (slice(start, start + size), f"{start}:{start + size}") if size else (start, str(start))
            flat = [value[place] if isinstance(value, Tensor) else value for value in case.inputs]
            parts.append(replace(case, label=f"{case.label}[{name}]", inputs=flat))
        return parts if all(self._calling.accepts(part.inputs) for part in parts) else []


def _contents(given: GivenInputs) -> Iterator[tuple[str, str, Any]]:
    """For each file and each call in memory: its label in reports, its name in errors, and what it holds."""
    for number, source in enumerate(given.sources, 1):
        if not isinstance(source, Path):
            yield f"call {number}", f"call {number}", source
            continue
        files = files_at(source)
        if not files:
            raise UnusableInput(f"--inputs: {source} holds no {', '.join(SUFFIXES[:3])} or .pt file.")
        for file in files:
            yield file.name, str(file), read_input_file(file)


def _with_tensors(call: Any, where: str) -> Any:
    def to_tensor(array: Any) -> Tensor:
        if array.dtype.kind not in "biufc":
            raise UnusableInput(f"--inputs: {where} holds an array of {array.dtype}, which is not a type of number.")
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))

    return tree_map_only((np.ndarray, np.generic), to_tensor, call)


def _require_tensor(value: Any, dtype: torch.dtype, name: str) -> None:
    if not isinstance(value, Tensor):
        raise UnusableInput(f"--inputs: {name} is of type {type(value).__name__}, and must be a tensor.")
    if not is_plain(value) or not has_data(value):
        raise UnusableInput(f"--inputs: {name} must be a dense tensor with data.")
    if value.dtype != dtype:
        raise UnusableInput(f"--inputs: {name} is {value.dtype}, and must be {dtype}.")


def _describe(call: Any) -> str:
    if isinstance(call, Mapping):
        names = sorted(map(str, call))
        if len(names) > _MOST_NAMES_SHOWN:
            return f"{names[:_MOST_NAMES_SHOWN]} and {len(names) - _MOST_NAMES_SHOWN} more"
        return str(names)
    if isinstance(call, (list, tuple)):
        return f"a {type(call).__name__} of length {len(call)}"
    return "one tensor without a name" if is_array(call) else f"a value of type {type(call).__name__}"


def _batch_size(flat: list[Any]) -> int:
    """The first size that all tensors share, or 0."""
    sizes = {len(value) if value.dim() else 0 for value in flat if isinstance(value, Tensor)}
    return sizes.pop() if len(sizes) == 1 else 0
