"""Separates what decides a kernel's code from what is passed to it, and compiles each distinct kernel once."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial
from typing import Any

from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.tile import Tile
from frostfold.runtime.engine.native.compiler import compiler_for
from frostfold.runtime.engine.native.language import ELEMENTS, INT, Pointer, Value
from frostfold.runtime.engine.native.machine import Machine
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.expressions import Literal
from frostfold.runtime.engine.plan.sizes import Polynomial, Size
from frostfold.runtime.engine.plan.views import Buffer, View


@dataclass(frozen=True)
class Address:
    """An argument that takes two slots: which base it counts from, and its distance from there in bytes."""

    buffer: Buffer
    offset: Size


@dataclass(frozen=True)
class _Slot:
    position: int


@dataclass(frozen=True)
class Call:
    """A compiled kernel, and the addresses and sizes that it is called with."""

    function: int
    arguments: tuple[Address | Size, ...]


def _rebuilt(item: Any, change: Callable[[Any], Any]) -> Any:
    """A kernel or a part of one, with its views, tiles, dynamic sizes and slots changed. Equal parts become one."""
    made: dict[Any, Any] = {}

    def rebuild(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(rebuild, part))
        if not is_dataclass(part):
            return part
        if part not in made:
            if isinstance(part, (View, Tile, Polynomial, _Slot)):
                made[part] = change(part)
            else:
                made[part] = type(part)(**{each.name: rebuild(getattr(part, each.name)) for each in fields(part)})  # type: ignore[misc]
        return made[part]

    return rebuild(item)


def views_of(kernel: Kernel) -> list[View]:
    """Through these alone does it touch memory."""
    return [part for part in parts_of(kernel) if isinstance(part, View)]


def with_all_views(kernel: Kernel, change: Callable[[View], View]) -> Kernel:
    changed: Kernel = _rebuilt(kernel, lambda part: change(part) if isinstance(part, View) else part)
    return changed


def parts_of(item: Any) -> list[Any]:
    """The item, and all that it is made of down to its views."""
    found = [item]
    for part in found:
        if isinstance(part, tuple):
            found += part
        elif is_dataclass(part) and not isinstance(part, (View, Polynomial)):
            found += vars(part).values()
    return found


def compiled(kernel: Kernel, machine: Machine) -> Call:
    arguments: list[Address | Size] = []
    positions: dict[Any, _Slot] = {}
    # All fills can share a few functions, since knowing their sizes would gain nothing.
    is_fill = isinstance(kernel.epilogue, Literal)

    def slot(argument: Address | Size) -> _Slot:
        if is_fill or argument not in positions:
            positions[argument] = _Slot(len(arguments) + sum(isinstance(each, Address) for each in arguments))
            arguments.append(argument)
        return positions[argument]

    def extent(size: Size) -> Any:
        return slot(size) if isinstance(size, Polynomial) or (is_fill and size > 1) else size

    def abstracted(part: Any) -> Any:
        if isinstance(part, View):
            start = slot(Address(part.buffer, part.offset))
            return View(start, 0, tuple(map(extent, part.sizes)), tuple(map(extent, part.strides)), part.dtype)
        return slot(_tile_address(part, machine) if isinstance(part, Tile) else part)

    return Call(_kernel_address(_rebuilt(kernel, abstracted), machine), tuple(arguments))


@cache
def _tile_address(tile: Tile, machine: Machine) -> int:
    return compiler_for(machine).address_of(repr(tile), Tile.PARAMETERS, tile.emit)


@cache
def _kernel_address(template: Kernel, machine: Machine) -> int:
    return compiler_for(machine).address_of(repr(template), 4, partial(_emit, template))


def _emit(template: Kernel, row: Value, context: Value, thread: Value, threads: Value) -> None:
    slots, team = Pointer.at(row, INT), Team(Pointer.at(context, INT), thread, threads)

    def loaded(size: Any) -> Any:
        return slots[size.position] if isinstance(size, _Slot) else size

    def bound(part: Any) -> Any:
        if not isinstance(part, View):
            return loaded(part)
        address = team.base(slots[part.buffer.position]) + slots[part.buffer.position + 1]
        sizes, strides = tuple(map(loaded, part.sizes)), tuple(map(loaded, part.strides))
        return View(Pointer.at(address, ELEMENTS[part.dtype]), 0, sizes, strides, part.dtype)

    _rebuilt(template, bound).emit(team)
