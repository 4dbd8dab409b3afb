"""Groups items by a key. Unlike `itertools.groupby`, it needs no sorting."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The groups come in the order of their first items, and each keeps the order of `items`."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def duplicates(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Only the groups of two or more."""
    return [group for group in grouped(items, key) if len(group) > 1]
