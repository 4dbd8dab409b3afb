"""Aligns two graphs by what their ops do and read. Node names play no part."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from difflib import SequenceMatcher
from itertools import count, groupby, takewhile
from operator import eq, itemgetter
from typing import Any

from frostfold.common.grouping import grouped
from frostfold.inspection.listing import Edge, Op, edges_in
from frostfold.report.digest import short_name
from frostfold.report.records import Line

_LONGEST_PIECE = 400
_MOST_COMPARED = 16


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
            found.append([*context, *_lines("-", befores, afters), *_lines("+", afters, befores)])
    return found


def _align(old: list[Op], new: list[Op], keys: list[Callable[[Op], Hashable]]) -> list[tuple[Op | None, Op | None]]:
    """The first key keeps repeated layers apart; the next one matches what is left between its matches."""
    if not (keys and old and new):
        return [*((op, None) for op in old), *((None, op) for op in new)]
    numbers: dict[Hashable, int] = {}
    old_keys, new_keys = ([numbers.setdefault(keys[0](op), len(numbers)) for op in side] for side in (old, new))
    pairs: list[tuple[Op | None, Op | None]] = []
    old_end = new_end = 0
    for old_at, new_at in _matches(old_keys, new_keys, 0, 0):
        pairs += [*_align(old[old_end:old_at], new[new_end:new_at], keys[1:]), (old[old_at], new[new_at])]
        old_end, new_end = old_at + 1, new_at + 1
    return pairs + _align(old[old_end:], new[new_end:], keys[1:])


def _matches(old: list[int], new: list[int], old_start: int, new_start: int) -> Iterator[tuple[int, int]]:
    """The positions of equal keys, in order. The matcher's time grows with the square or worse, so it gets pieces."""
    head = _common_length(old, new)
    tail = _common_length(reversed(old[head:]), reversed(new[head:]))
    yield from zip(range(old_start, old_start + head), count(new_start))
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    old_start, new_start = old_start + head, new_start + head
    if len(old) + len(new) <= _LONGEST_PIECE:
        for old_at, new_at, size in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
            yield from ((old_start + old_at + step, new_start + new_at + step) for step in range(size))
    elif old and new:
        old_cut, new_cut = _cut(old, new)
        yield from _matches(old[:old_cut], new[:new_cut], old_start, new_start)
        yield from _matches(old[old_cut:], new[new_cut:], old_start + old_cut, new_start + new_cut)
    yield from zip(range(old_start + len(old), old_start + len(old) + tail), count(new_start + len(new)))


def _common_length(old: Iterable[int], new: Iterable[int]) -> int:
    """How many keys are equal at the start."""
    return len(list(takewhile(bool, map(eq, old, new))))


def _cut(old: list[int], new: list[int]) -> tuple[int, int]:
    """Near the middle, and if possible at a key that each side has once."""
    counts, places = Counter(old), {key: at for at, key in enumerate(new)}
    once = {key for key, times in Counter(new).items() if times == counts[key] == 1}
    margin = len(old) / 8
    anchors = [(at, places[key]) for at, key in enumerate(old) if key in once and margin < at < len(old) - margin]
    # The median of a few, since any one may be an op that has moved.
    first = max(len(anchors) // 2 - 4, 0)
    middle = sorted(anchors[first : first + 9], key=itemgetter(1))
    return middle[len(middle) // 2] if middle else (len(old) // 2, len(new) // 2)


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


def _lines(sign: str, ops: list[Op], counterparts: list[Op]) -> list[Line]:
    by_kind = {group[0].kind: group for group in grouped(counterparts, lambda op: op.kind)}
    return [_line(sign, op, by_kind.get(op.kind, [])[:_MOST_COMPARED]) for op in ops]


def _line(sign: str, op: Op, alike: list[Op]) -> Line:
    parts, essentials = [], []
    for name, value in _given(op):
        is_operand = any(edges_in(value))
        parts.append(("" if is_operand or name.isdigit() else f"{name}=") + _text(value, _label))
        if is_operand or any(other.arguments.get(name) != value for other in alike):
            essentials.append(parts[-1])
    if len(essentials) < len(parts):
        essentials.append("…")
    result = f" → {op.makes[0].value.type}" if len(op.makes) == 1 else ""
    is_same_type = all([e.value.type for e in other.makes] == [e.value.type for e in op.makes] for other in alike)
    call = "  " * op.depth + op.kind
    text = f"{call}({', '.join(parts)}){result}"
    brief = f"{call}({', '.join(essentials)}){'' if is_same_type else result}"
    return Line(sign, op.kind, op.module, text, brief)
