"""What all kernels share: an output, and an elementwise epilogue that gives the values to store in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from frostfold.runtime.engine.kernels.functions import FUNCTIONS, from_bf16, to_bf16
from frostfold.runtime.engine.native.language import (
    FLOAT,
    HALF,
    INT,
    INT8,
    Lanes,
    Operand,
    Pointer,
    Value,
    constant,
    select,
    splat,
    when,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import (
    Apply,
    Computed,
    Count,
    Expression,
    Literal,
    Lookup,
    views_in,
    with_views,
)
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View


@dataclass(frozen=True)
class Kernel:
    """One piece of work that all threads share. The views of `epilogue` have the sizes of `output`.

    Its fields are all that decides its code. Addresses and dynamic sizes among them become arguments, so the layers of
    a model share one compiled function, and a new size compiles nothing.
    """

    output: View
    epilogue: Expression
    #: What the profile calls it.
    label: ClassVar[str] = "kernel"

    def emit(self, team: Team) -> None:
        raise NotImplementedError

    def simplified(self) -> Kernel:
        """The same work in as few loops as possible. Nothing is fused into the result."""
        return self

    @property
    def flops(self) -> Size:
        """Of its products. An instruction on narrower numbers counts as one on fp32."""
        return 0

    @property
    def weight_bytes(self) -> Size:
        """Of the packed weights that it streams through."""
        return 0

    @property
    def activations(self) -> list[View]:
        """What else it must read or write. Only a profile asks."""
        return self.epilogue_views

    @property
    def epilogue_views(self) -> list[View]:
        return [self.output, *views_in(self.epilogue)]

    def with_epilogue_views(self, change: Callable[[View], View]) -> Self:
        return replace(self, output=change(self.output), epilogue=with_views(self.epilogue, change))

    def finish(self, team: Team, index: Sequence[Operand], lanes: Lanes, *computed: Value, dim: int = -1) -> None:
        """Applies the epilogue to a vector that starts at `index` and runs along `dim`, and stores it."""
        value = evaluate(self.epilogue, team, index, lanes, computed, dim)
        self.output.at(*index).store(narrowed(value, self.output.dtype), lanes, _lane_stride(self.output, lanes, dim))


def evaluate(
    expression: Expression, team: Team, index: Sequence[Operand], lanes: Lanes, computed: Sequence[Value], dim: int
) -> Value:
    """A lookup's index must be the same in all lanes."""
    known: dict[int, Value] = {}

    def load(view: View, pointer: Pointer) -> Value:
        return widened(pointer.load(lanes, _lane_stride(view, lanes, dim)), view.dtype)

    def value_of(part: Expression) -> Value:
        if id(part) not in known:
            match part:
                case Apply():
                    known[id(part)] = FUNCTIONS[part.function](*map(value_of, part.operands))
                case Literal():
                    known[id(part)] = constant(part.number, lanes.count)
                case Count():
                    known[id(part)] = splat((constant(0, element=INT) + part.size).cast("sitofp", FLOAT), lanes.count)
                case Computed():
                    known[id(part)] = computed[part.index]
                case Lookup():
                    known[id(part)] = load(part.first_row, part.first_row.at(*index) + _row_offset(part, team, index))
                case View():
                    known[id(part)] = load(part, part.at(*index))
        return known[id(part)]

    return value_of(expression)


def _lane_stride(view: View, lanes: Lanes, dim: int) -> Operand:
    is_single = lanes.count == 1 or (isinstance(view.sizes[dim], int) and view.sizes[dim] == 1)
    return 1 if is_single else view.strides[dim]


def _row_offset(lookup: Lookup, team: Team, index: Sequence[Operand]) -> Operand:
    row = lookup.index.at(*index)[0].cast("sext", INT)
    is_inside = (row >= 0) & (row < lookup.rows)
    with when(~is_inside):
        team.give_up()
    row = select(is_inside, row, 0)
    if lookup.block_rows == 1:
        return row * lookup.row_stride
    return row // lookup.block_rows * lookup.block_stride + row % lookup.block_rows * lookup.row_stride


def widened(stored: Value, dtype: torch.dtype) -> Value:
    """In fp32."""
    if dtype == torch.bfloat16:
        return from_bf16(stored)
    if dtype == torch.bool:
        truth: Value = select(stored.equals(0), 0.0, 1.0)
        return truth
    conversions = {torch.float16: "fpext", torch.float64: "fptrunc", torch.uint8: "uitofp"}
    return stored if dtype == torch.float32 else stored.cast(conversions.get(dtype, "sitofp"), FLOAT)


def narrowed(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return to_bf16(value)
    if dtype == torch.bool:
        return (~value.equals(0.0)).cast("zext", INT8)
    assert dtype in (torch.float32, torch.float16), f"no kernel can store {dtype}"
    return value if dtype == torch.float32 else value.cast("fptrunc", HALF)
