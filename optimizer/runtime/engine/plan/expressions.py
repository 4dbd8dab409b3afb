"""Elementwise work, as a tree over views that all have the same sizes. It computes in fp32, and a truth is 0 or 1."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View


@dataclass(frozen=True)
class Literal:
    """Held as bits, so that the two zeros differ and a NaN equals itself."""

    bits: int

    @classmethod
    def of(cls, number: float) -> Literal:
        return cls(int(torch.tensor(float(number), dtype=torch.float32, device="cpu").view(torch.int32)))

    @property
    def number(self) -> float:
        return float(struct.unpack("<f", struct.pack("<i", self.bits))[0])


@dataclass(frozen=True)
class Count:
    """A size, as a float."""

    size: Size


@dataclass(frozen=True)
class Computed:
    """A value that the kernel around the expression supplies: the sum of a product, or one of its reductions."""

    index: int = 0


@dataclass(frozen=True)
class Lookup:
    """Row `index` of a table with `rows` rows, of which `first_row` is the first. The kernel gives up on any other.

    The rows may lie in blocks, as the output channels of a packed weight do.
    """

    first_row: View
    index: View
    rows: Size
    row_stride: Size
    block_rows: int = 1
    block_stride: Size = 0


@dataclass(frozen=True)
class Apply:
    """`function` is a name in the table of elementwise functions."""

    function: str
    operands: tuple[Expression, ...]

    @cached_property
    def size(self) -> int:
        return 1 + sum(map(size_of, self.operands))


Expression = View | Literal | Count | Computed | Lookup | Apply


def apply(function: str, *operands: Expression | float) -> Apply:
    return Apply(function, tuple(Literal.of(each) if isinstance(each, (int, float)) else each for each in operands))


def size_of(expression: Expression) -> int:
    return expression.size if isinstance(expression, Apply) else 1


def rounded_to(expression: Expression, dtype: torch.dtype) -> Expression:
    """The value as it would be after being stored in this dtype and read again."""
    function = {torch.bfloat16: "round_to_bf16", torch.float16: "round_to_fp16"}.get(dtype)
    return apply(function, expression) if function else expression


def leaves(expression: Expression) -> Iterator[Expression]:
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from leaves(operand)
    else:
        yield expression


def views_in(expression: Expression) -> list[View]:
    found: list[View] = []
    for leaf in leaves(expression):
        if isinstance(leaf, Lookup):
            found += [leaf.first_row, leaf.index]
        elif isinstance(leaf, View):
            found.append(leaf)
    return found


def with_leaves(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if isinstance(expression, Apply):
        return Apply(expression.function, tuple(with_leaves(operand, change) for operand in expression.operands))
    return change(expression)


def with_views(expression: Expression, change: Callable[[View], View]) -> Expression:
    def changed(leaf: Expression) -> Expression:
        if isinstance(leaf, Lookup):
            places = (leaf.rows, leaf.row_stride, leaf.block_rows, leaf.block_stride)
            return Lookup(change(leaf.first_row), change(leaf.index), *places)
        return change(leaf) if isinstance(leaf, View) else leaf

    return with_leaves(expression, changed)
