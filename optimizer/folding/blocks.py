"""Computes elementwise arithmetic on a large weight a block at a time, so that no step's result exists in full.

Scaling a bf16 weight in fp32 would otherwise take four times its size, and fault all of that memory in.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import aten, fake, is_tensor
from frostfold.graph.tensors import outermost_first

# Each element of these is rounded the same way wherever it falls in a vector register.
_EXACT = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.abs.default, aten.round.default, aten._to_copy.default),
)
BLOCK_ELEMENTS = 1 << 18
_LONGEST_CHAIN, _MOST_READERS = 16, 3


def is_blockwise(node: Node) -> bool:
    if node.target not in _EXACT or len(node.args) > 2 or node.kwargs.keys() - {"dtype"}:
        return False
    return fake(node).numel() > BLOCK_ELEMENTS and all(
        is_tensor(value) and fake(value).layout == torch.strided and not fake(value).is_complex()
        for value in (node, *node.all_input_nodes)
    )


@dataclass(frozen=True)
class Pending:
    """A node that has its operands, some of which may be pending too."""

    node: Node
    operands: dict[Node, Any]
    call: Callable[[Node, dict[Node, Any]], Tensor]

    @cached_property
    def _length(self) -> int:
        return 1 + sum(each._length for each in self.operands.values() if isinstance(each, Pending))

    def can_wait_for(self, reader: Node) -> bool:
        """Whether `reader` may compute this node block by block. Every such reader repeats the work."""
        is_cheap = self._length < _LONGEST_CHAIN and len(self.node.users) <= _MOST_READERS
        return is_cheap and is_blockwise(reader) and fake(reader).shape == fake(self.node).shape

    def blocks(self) -> Iterator[Tensor]:
        return (self._block(*cut) for cut in self._cuts())

    def whole(self) -> Tensor:
        like = fake(self.node)
        result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        for cut in self._cuts():
            result.narrow(*cut).copy_(self._block(*cut))
        return result

    def _cuts(self) -> Iterator[tuple[int, int, int]]:
        """Axes count from the end, as broadcasting does. No cut is one wide: kernels round a lone element otherwise."""
        like = fake(self.node)
        axis = next(axis for axis in outermost_first(like.stride()) if like.shape[axis] > 1)
        size = like.shape[axis]
        starts = range(0, size - 1, max(BLOCK_ELEMENTS * size // like.numel(), 2))
        return ((axis - like.dim(), start, end - start) for start, end in pairwise([*starts, size]))

    def _block(self, axis: int, start: int, length: int) -> Tensor:
        def part(value: Any) -> Any:
            if isinstance(value, Pending):
                return value._block(axis, start, length)
            return value.narrow(axis, start, length) if value.dim() >= -axis and value.shape[axis] > 1 else value

        return self.call(self.node, {source: part(value) for source, value in self.operands.items()})
