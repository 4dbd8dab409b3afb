"""Works out how to call a region on inputs of certain sizes. A decoder needs a new plan for every token."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import aten, example, fake
from frostfold.graph.tensors import outermost_first, same_layout
from frostfold.runtime.engine.memory import in_huge_pages
from frostfold.runtime.engine.plan.size_vector import SizeVector
from frostfold.runtime.engine.plan.views import Constant, View, dense_strides
from frostfold.runtime.engine.regions import LoweredRegion
from frostfold.runtime.engine.schedule import Table
from frostfold.runtime.provider import Region


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def new(self) -> Tensor:
        return in_huge_pages(torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device="cpu"))


class Plan(NamedTuple):
    """All that follows from the sizes, strides and dtypes of a call's inputs."""

    symbols: Mapping[str, int]
    table: Table
    #: The position of each tensor that the kernels read, and the layout to copy it into if it has another.
    operands: list[tuple[int, Layout | None]]
    #: How many bytes each of those spans.
    spans: list[int]
    results: list[Layout]
    #: Unless the results are sure to be contiguous: all that their layout in torch could depend on.
    layout_key: Hashable | None


class _Operand(NamedTuple):
    position: int
    view: View
    is_written: bool
    takes_int32: bool
    recorded: Hashable
    was_contiguous: bool


class Planner:
    def __init__(self, region: Region, lowered: LoweredRegion, constants: Mapping[Constant, Tensor]) -> None:
        positions, members = {node: at for at, node in enumerate(region.inputs)}, set(region.nodes)
        self._schedule = lowered.schedule
        self._addresses = np.array([constants[each].data_ptr() for each in lowered.schedule.constants], np.int64)
        self._symbols = [(name, positions[source], axis) for name, (source, axis) in lowered.symbols.items()]
        self._integers = [positions[node] for node in lowered.integers]
        self._operands = [
            _Operand(positions[node], view, node in lowered.written, _only_ids(node, members), *_as_recorded(node))
            for node, view in lowered.operands.items()
        ]
        self._results = [lowered.results[node] for node in region.outputs]
        self._gives_contiguous = all(view.is_contiguous() for view in self._results)
        extents = (view.sizes + view.strides for view in (*lowered.operands.values(), *self._results))
        self._sizes = SizeVector([*lowered.integers.values(), *(size for each in extents for size in each)])

    def plan(self, given: Sequence[Any]) -> Plan | None:
        """`given` has each input's sizes, strides and dtype, or its value. None if the kernels cannot take them."""
        symbols = {name: given[at] if axis is None else given[at][0][axis] for name, at, axis in self._symbols}
        try:
            values = iter(self._sizes.at(symbols).tolist())
            table = self._schedule.table(symbols, self._addresses)
        except (ZeroDivisionError, OverflowError):
            return None
        if table is None or [given[at] for at in self._integers] != list(islice(values, len(self._integers))):
            return None

        def next_layout(view: View) -> Layout:
            return Layout(tuple(islice(values, view.rank)), tuple(islice(values, view.rank)), view.dtype)

        operands: list[tuple[int, Layout | None]] = []
        spans, is_as_recorded = [], self._gives_contiguous
        for operand in self._operands:
            layout, actual = next_layout(operand.view), given[operand.position]
            if operand.was_contiguous and actual == layout:
                operands.append((operand.position, None))
                spans.append(math.prod(layout.sizes) * layout.dtype.itemsize)
                continue
            sizes, strides, dtype = actual
            fits = sizes == layout.sizes and dtype == layout.dtype and same_layout(sizes, strides, layout.strides)
            is_convertible = dtype == layout.dtype or (dtype == torch.int32 and operand.takes_int32)
            if not fits and (operand.is_written or sizes != layout.sizes or not is_convertible):
                return None
            operands.append((operand.position, None if fits else layout))
            last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            spans.append((last + 1) * dtype.itemsize)
            is_as_recorded = is_as_recorded and _arrangement(sizes, strides) == operand.recorded
        results = list(map(next_layout, self._results))
        # Recorded strides can differ from those of torch's real kernels, so only contiguous ones are trusted.
        layout_key = None if is_as_recorded else _layout_key([given[at] for at, _ in operands], results)
        return Plan(symbols, table, operands, spans, results, layout_key)


def _layout_key(operands: Sequence[Any], results: Sequence[Layout]) -> Hashable:
    """An order says nothing about dimensions of size one, so what is learnt holds only while the same ones are."""
    ones = tuple(size == 1 for sizes, _, _ in (*operands, *results) for size in sizes)
    return tuple(_arrangement(sizes, strides) for sizes, strides, _ in operands), ones


def _only_ids(node: Node, members: set[Node]) -> bool:
    """An embedding takes int32 as it does int64."""
    return all(
        reader.target is aten.sym_size.int or (reader.target is aten.embedding.default and reader.args[1] is node)
        for reader in members.intersection(node.users)
    )


def _arrangement(sizes: Sequence[int], strides: Sequence[int]) -> Hashable:
    """The order of the dimensions in memory, which of them repeat, and whether there are gaps."""
    order = outermost_first(strides)
    return tuple(order), tuple(stride == 0 for stride in strides), tuple(strides) == dense_strides(sizes, order)


def _as_recorded(node: Node) -> tuple[Hashable, bool]:
    """Its arrangement at export, and whether that was plainly contiguous."""
    sizes, strides = ([example(each) or 0 for each in part] for part in (fake(node).shape, fake(node).stride()))
    return _arrangement(sizes, strides), tuple(strides) == dense_strides(sizes)
