"""Real tensors: who shares storage, and copies that keep a layout."""

import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from frostfold.common.grouping import duplicates, grouped

Key = TypeVar("Key")


def by_storage(tensors: Mapping[Key, Tensor]) -> list[list[Key]]:
    """The keys, grouped by the memory that their tensors share."""

    def address(key: Key) -> Hashable:
        storage = tensors[key].untyped_storage()
        return storage.data_ptr() if storage.nbytes() and has_data(tensors[key]) else object()

    return grouped(tensors, address)


def tie_key(tensor: Tensor) -> Hashable:
    """Equal for tied tensors: the same elements of the same memory. One without elements or data is tied to none."""
    if not tensor.numel() or not has_data(tensor):
        return object()
    return tensor.data_ptr(), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def ties(tensors: Mapping[Key, Tensor]) -> list[list[Key]]:
    """Each group of two or more keys that name one tensor."""
    return duplicates(tensors, lambda key: tie_key(tensors[key]))


def is_plain(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and type(value.data) is Tensor
        and value.layout == torch.strided
        and not value.is_quantized
    )


def has_data(value: object) -> bool:
    return not isinstance(value, Tensor) or value.untyped_storage().device.type != "meta"


def share_storage(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


def extent(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def overlapping(tensors: Mapping[Key, Tensor]) -> Iterator[tuple[Key, Key]]:
    """The pairs whose stretches of memory meet."""
    open_ends: dict[Key, int] = {}
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.numel() and has_data(tensor):
            open_ends = {other: stop for other, stop in open_ends.items() if stop > tensor.data_ptr()}
            yield from ((other, key) for other in open_ends)
            open_ends[key] = tensor.data_ptr() + extent(tensor)


def view_of(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device=storage.device)
    return blank.set_(storage, like.storage_offset(), like.shape, like.stride())


def clone_together(tensors: Mapping[Key, Tensor], device: str | None = None) -> dict[Key, Tensor]:
    """Copies with the same strides, which share storage with each other as the originals do."""
    copies: dict[Key, Tensor] = {}
    for group in by_storage(tensors):
        source = tensors[group[0]].untyped_storage()
        storage = torch.UntypedStorage(source.nbytes(), device=device or source.device)
        storage.copy_(source)
        copies |= {key: view_of(storage, tensors[key]) for key in group}
    return {key: copies[key] for key in tensors}


def clone_tensors(values: Sequence[Any]) -> list[Any]:
    """The values, with the tensors among them cloned together."""
    tensors = clone_together({position: value for position, value in enumerate(values) if isinstance(value, Tensor)})
    return [tensors.get(position, value) for position, value in enumerate(values)]


def channels_last(rank: int) -> torch.memory_format:
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense_strides(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides that keep the order of the dimensions in memory and leave no gaps. Expanded dimensions stay so."""
    dense, step = [0] * len(sizes), 1
    for dim in reversed(outermost_first(strides)):
        if strides[dim]:
            dense[dim] = step
            step *= max(sizes[dim], 1)
    # Kernels read a memory format even from the strides of dimensions of size one, so those are kept if they can be.
    return tuple(strides if same_layout(sizes, strides, dense) and 0 not in sizes else dense)


def materialized_strides(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """As `dense_strides`, but every element gets memory of its own: an expanded dimension becomes the innermost."""
    return dense_strides(sizes, [stride or 1 for stride in strides])


def same_layout(sizes: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return 0 in sizes or all(a == b for size, a, b in zip(sizes, strides, others, strict=True) if size != 1)


def without_repeats(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """One entry along each dimension that `strides` expands."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if tensor.dim() else tensor


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    without_repeats(copy, strides).copy_(without_repeats(tensor, strides))
    return copy


def compact(tensor: Tensor) -> Tensor:
    """The tensor without gaps between its elements."""
    dense = dense_strides(tensor.shape, tensor.stride())
    return tensor if same_layout(tensor.shape, tensor.stride(), dense) else with_strides(tensor, dense)


def raw_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps, as a flat tensor of bytes."""
    count = without_repeats(tensor, tensor.stride()).numel()
    return tensor.as_strided((count,), (1,)).view(torch.uint8)


def bits(tensor: Tensor) -> Tensor:
    """The bytes of any dense tensor's elements, in their order in memory."""
    return raw_bytes(compact(tensor))


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Unlike `torch.equal`, this tells the two zeros apart, and finds a NaN equal to itself."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    if not same_layout(one.shape, one.stride(), other.stride()):
        one, other = one.contiguous(), other.contiguous()
    return torch.equal(bits(one), bits(other))


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of its `bits`."""
    return zlib.crc32(bits(tensor).numpy().data)
