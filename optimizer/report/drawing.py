"""Lays a small graph out in rows, with data flowing down."""

from dataclasses import dataclass
from statistics import fmean

from frostfold.report.records import Step

_WIDTH, _HEIGHT, _GAP, _ROW = 132, 34, 10, 56
_LONGEST_LABEL = 20


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    label: str
    shape: str
    role: str
    width: int = _WIDTH
    height: int = _HEIGHT


@dataclass(frozen=True)
class Picture:
    number: int
    width: int
    height: int
    boxes: list[Box]
    edges: str  # as an SVG path


def draw(steps: tuple[Step, ...], number: int) -> Picture:
    rows = _rows(steps)
    width = max(map(len, rows), default=1) * (_WIDTH + _GAP) + _GAP
    boxes: dict[int, Box] = {}
    for height, row in enumerate(rows):
        # Each box goes as near as it can to its readers, which are already placed.
        row.sort(key=lambda at: fmean([box.x for reader, box in boxes.items() if at in steps[reader].inputs] or [0]))
        left = (width - len(row) * (_WIDTH + _GAP) + _GAP) // 2
        for column, at in enumerate(row):
            step, y = steps[at], (len(rows) - 1 - height) * _ROW + 1
            boxes[at] = Box(left + column * (_WIDTH + _GAP), y, _fit(step), step.shape[: _LONGEST_LABEL + 2], step.role)
    edges = "".join(_edge(boxes[source], boxes[at]) for at, step in enumerate(steps) for source in step.inputs)
    return Picture(number, width, max(len(rows) - 1, 0) * _ROW + _HEIGHT + 2, list(boxes.values()), edges)


def _rows(steps: tuple[Step, ...]) -> list[list[int]]:
    """From the bottom up, with each step just above its highest reader."""
    heights = [0] * len(steps)
    for at in reversed(range(len(steps))):
        for source in steps[at].inputs:
            heights[source] = max(heights[source], heights[at] + 1)
    return [[at for at, own in enumerate(heights) if own == height] for height in range(max(heights, default=-1) + 1)]


def _fit(step: Step) -> str:
    """An op is known by the start of its name, and a weight by the end."""
    label, room = step.label, _LONGEST_LABEL - 1
    if len(label) <= _LONGEST_LABEL:
        return label
    return "…" + label[-room:] if label.startswith(("p_", "b_", "c_")) else label[:room] + "…"


def _edge(source: Box, reader: Box) -> str:
    start, end, top = source.x + _WIDTH // 2, reader.x + _WIDTH // 2, source.y + _HEIGHT
    bend = (top + reader.y) // 2
    # A straight edge that skips a row would hide behind that row's box.
    would_hide = start == end and reader.y - source.y > _ROW
    swing = _WIDTH * 3 // 4 if would_hide else 0
    return f"M{start} {top}C{start + swing} {bend} {end + swing} {bend} {end} {reader.y}"
