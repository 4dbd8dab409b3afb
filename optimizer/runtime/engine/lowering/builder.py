"""Collects the kernels of one region, and what they assume about dynamic sizes."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.runtime.engine.kernels.elementwise import Elementwise
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.native.machine import Machine
from frostfold.runtime.engine.plan.expressions import Expression, Literal, views_in, with_views
from frostfold.runtime.engine.plan.sizes import Size, Unsupported, is_static
from frostfold.runtime.engine.plan.views import Constant, Sizes, Temporary, View, dense

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MISFIT = "its sizes do not fit together"

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: By the name of an op's overload. Each takes the builder, then the op's arguments in the order of its schema.
LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(names: str, namespace: str = "aten") -> Callable[[_Function], _Function]:
    """A name without an overload stands for the default one."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            LOWERINGS[f"{namespace}.{name}" if "." in name else f"{namespace}.{name}.default"] = function
        return function

    return register


@dataclass
class Shared:
    """What all regions of one program have in common."""

    machine: Machine
    #: The weights that no call writes, and whether they may be replaced later.
    weights: dict[Node, Tensor]
    weights_may_change: bool
    #: Weights as kernels want them, so that each is held once.
    constants: dict[Hashable, Any] = field(default_factory=dict)
    #: What kernels assume about the values of some weights. Where that does not hold, torch gets their region.
    assumptions: dict[Node, set[Callable[[Tensor], bool]]] = field(default_factory=dict)

    def require(self, weight: Node, holds: Callable[[Tensor], bool]) -> None:
        self.assumptions.setdefault(weight, set()).add(holds)


@dataclass(frozen=True)
class Step:
    """A kernel, and the node that it is there for."""

    kernel: Kernel
    node: Node


class Builder:
    """Tensors are views, and sizes are ints or polynomials. A lowering that cannot go on raises `Unsupported`.

    Lowerings work out their results' sizes themselves, since those that a file records may be wrong.
    """

    #: The node that is being lowered, and the sizes and dtype that are recorded for its first result.
    node: Node
    sizes: Sizes
    dtype: torch.dtype

    def __init__(self, shared: Shared) -> None:
        self.shared, self.machine = shared, shared.machine
        self.steps: list[Step] = []
        self.values: dict[Node, Any] = {}
        #: Sizes that must not be negative. A call at which one is goes to torch.
        self.conditions: list[Size] = []
        #: Values that several ops need in the same form.
        self.remembered: dict[Hashable, View] = {}

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Unsupported(otherwise)

    def require_at_most(self, size: Size, limit: Size) -> None:
        if is_static(limit - size):
            self.require(limit - size >= 0, MISFIT)
        else:
            self.conditions.append(limit - size)

    def require_equal(self, one: Size, other: Size) -> None:
        if one != other:
            self.require_at_most(one, other)
            self.require_at_most(other, one)

    def require_sizes(self, sizes: Sequence[Size], expected: Sequence[Size]) -> None:
        self.require(len(sizes) == len(expected), MISFIT)
        for one, other in zip(sizes, expected, strict=True):
            self.require_equal(one, other)

    def require_floats(self, *views: Any) -> None:
        """These and the result must have one dtype, as torch demands."""
        same = all(view is None or view.dtype == self.dtype for view in views)
        self.require(same and self.dtype in FLOATS, "it is not in fp32, bf16 or fp16")

    def dimension(self, dim: int, rank: int) -> int:
        self.require(is_static(dim) and -rank <= dim < rank, "it has no such dimension")
        return dim % rank

    def add(self, kernel: Kernel) -> View:
        self.steps.append(Step(kernel, self.node))
        return kernel.output

    def temporary(self, sizes: Sequence[Size], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        self.require(dtype in (*FLOATS, torch.bool), "its result is neither a float nor a flag")
        return dense(Temporary(dtype, math.prod(sizes)), sizes, order)

    def table(self, values: Tensor) -> View:
        """A constant that comes from no weight."""
        buffer = Constant(values.dtype, values.numel(), None, lambda out, _: out.copy_(values.flatten()))
        return dense(buffer, values.shape)

    def broadcast(self, view: View, sizes: Sequence[Size]) -> View:
        self.require(view.rank <= len(sizes), MISFIT)
        for own, wanted in zip(reversed(view.sizes), reversed(sizes), strict=False):
            if own != 1:
                self.require_equal(own, wanted)
        return view.expand(sizes)

    def store(self, output: View, expression: Expression) -> View:
        """The expression's views broadcast to the output."""
        fitted = with_views(expression, lambda view: self.broadcast(view, output.sizes))
        return self.add(Elementwise(output, fitted))

    def compute(self, expression: Expression, sizes: Sequence[Size], dtype: torch.dtype) -> View:
        """Into a temporary that is laid out like an operand, and for choice like one that a kernel wrote."""
        whole = [view for view in views_in(expression) if view.sizes == tuple(sizes) and not _repeats(view)]
        whole.sort(key=lambda view: not isinstance(view.buffer, Temporary))
        return self.store(self.temporary(sizes, dtype, whole[0].memory_order if whole else None), expression)

    def copy(self, view: View, dtype: torch.dtype | None = None) -> View:
        """A contiguous one."""
        return self.store(self.temporary(view.sizes, dtype or view.dtype), view)

    def reshape(self, view: View, sizes: Sequence[Size]) -> View:
        self.require_equal(view.count, math.prod(sizes))
        reshaped = view.reshape(sizes) or dense(self.copy(view).buffer, sizes)
        self.remembered["reshaped from", reshaped] = view
        return reshaped

    def as_rows(self, view: View, dtype: torch.dtype = torch.float32) -> View:
        """With the last dimension dense: what the tile reads."""
        if view.dtype == dtype and view.has_dense_rows:
            return view
        if ("rows", view, dtype) not in self.remembered:
            self.remembered["rows", view, dtype] = self.copy(view, dtype)
        return self.remembered["rows", view, dtype]

    def pad(
        self, view: View, margins: Sequence[tuple[Size, Size]], value: float, dtype: torch.dtype, order: Sequence[int]
    ) -> View:
        """`margins` has the amounts before and after each dimension."""
        sizes = [before + size + after for size, (before, after) in zip(view.sizes, margins, strict=True)]
        padded = inner = self.temporary(sizes, dtype, order)
        for dim in order:
            (before, after), size = margins[dim], view.sizes[dim]
            for start, length in ((0, before), (before + size, after)):
                self.require_at_most(0, length)
                if length != 0:
                    self.store(inner.narrow(dim, start, length), Literal.of(value))
            inner = inner.narrow(dim, before, size)
        self.store(inner, view)
        source = self.node.all_input_nodes[0]
        if dtype == view.dtype and isinstance(view.buffer, Temporary) and self.values[source] == view:
            # If later readers take it from here too, its kernel can write it here in the first place.
            self.values[source] = inner
        return padded


def _repeats(view: View) -> bool:
    return any(stride == 0 and size != 1 for size, stride in zip(view.sizes, view.strides, strict=True))


def per_dimension(given: int | Sequence[int], count: int) -> list[int]:
    """Torch lets one number stand for all."""
    numbers = list(given) if isinstance(given, Sequence) else [given]
    if not is_static(*numbers) or len(numbers) not in (1, count):
        raise Unsupported("its geometry is dynamic")
    return numbers * count if len(numbers) == 1 else numbers
