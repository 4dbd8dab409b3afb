"""Aligns two graphs by what their ops do and read. Node names play no part."""

from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from frostfold.report.digest import short_name
from frostfold.report.listing import Edge, Op, edges_in
from frostfold.report.records import Line


def hunks(old: list[Op], new: list[Op]) -> list[list[Line]]:
    """Each run of differing ops, after the op that comes before it in both graphs."""
    pairs = _align(old, new, [lambda op: (op.module, _structure(op)), _structure])
    twins = {before: after for before, after in pairs if before and after}

    def is_same(pair: tuple[Op | None, Op | None]) -> bool:
        before, after = pair
        return bool(before and after and not _is_rewired(before, after, twins, matched))

    matched = set(twins.values())
    found, context = [], []
    for same, run in groupby(pairs, is_same):
        befores, afters = (list(filter(None, side)) for side in zip(*run, strict=True))
        if same:
            context = [_line(" ", afters[-1], [])]
        else:
            removed, added = [_line("-", op, afters) for op in befores], [_line("+", op, befores) for op in afters]
            found.append(context + removed + added)
    return found


def _align(old: list[Op], new: list[Op], keys: list[Callable[[Op], Hashable]]) -> list[tuple[Op | None, Op | None]]:
    """The first key keeps repeated layers apart; the next one matches what is left between its matches."""
    if not (keys and old and new):
        return [*((op, None) for op in old), *((None, op) for op in new)]
    matcher = SequenceMatcher(None, list(map(keys[0], old)), list(map(keys[0], new)), autojunk=False)
    pairs: list[tuple[Op | None, Op | None]] = []
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        befores, afters = old[old_start:old_end], new[new_start:new_end]
        pairs += zip(befores, afters, strict=True) if tag == "equal" else _align(befores, afters, keys[1:])
    return pairs


def _structure(op: Op) -> Hashable:
    given = tuple((name, _text(value, lambda edge: "·" if edge.maker else edge.name)) for name, value in _given(op))
    return op.target, op.depth, given, tuple(edge.value.type for edge in op.makes)


def _is_rewired(before: Op, after: Op, twins: dict[Op, Op], matched: set[Op]) -> bool:
    """Reading an op that was itself added or removed is no change of its own."""
    return any(
        twins[old.maker] is not new.maker or old.maker.makes.index(old) != new.maker.makes.index(new)
        for old, new in zip(before.reads, after.reads, strict=True)
        if old.maker and new.maker and old.maker in twins and new.maker in matched
    )


def _given(op: Op) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in op.arguments.items() if value is not None)


def _text(argument: Any, label: Callable[[Edge], str]) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(_text(item, label) for item in argument)}]"
    return label(argument) if isinstance(argument, Edge) else str(argument)


def _label(edge: Edge) -> str:
    if edge.maker is None:
        return short_name(edge.name)
    return edge.maker.kind + (f"#{edge.maker.makes.index(edge)}" if len(edge.maker.makes) > 1 else "")


def _line(sign: str, op: Op, counterparts: list[Op]) -> Line:
    alike = [other for other in counterparts if other.kind == op.kind]
    parts, essentials = [], []
    for name, value in _given(op):
        is_operand = any(edges_in(value))
        parts.append(("" if is_operand or name.isdigit() else f"{name}=") + _text(value, _label))
        if is_operand or any(other.arguments.get(name) != value for other in alike):
            essentials.append(parts[-1])
    essentials += ["…"] * (len(essentials) < len(parts))
    result = f" → {op.makes[0].value.type}" if len(op.makes) == 1 else ""
    is_same_type = all([e.value.type for e in other.makes] == [e.value.type for e in op.makes] for other in alike)
    call = "  " * op.depth + op.kind
    text, brief = f"{call}({', '.join(parts)}){result}", f"{call}({', '.join(essentials)}){result * (not is_same_type)}"
    return Line(sign, op.kind, op.module, text, brief)
