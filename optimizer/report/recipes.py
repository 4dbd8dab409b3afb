"""Draws how a folded value is made, as a tree with the source weights at its leaves."""

from collections.abc import Iterator

from frostfold.report.digest import shared_name, short_name
from frostfold.report.records import FoldedValue

_LONGEST_CHAIN = 6
_SHORT_NAME = 32


def tree(values: list[FoldedValue]) -> Iterator[tuple[str, str, str]]:
    """For values with one recipe: each line's guides, its ops, and the weight that they read, if any."""
    steps = values[0].recipe
    seen: set[int] = set()
    pending = [(len(steps) - 1, "", True)]
    while pending:
        position, indent, is_last = pending.pop()
        chain, weight = list[str](), ""
        inputs: tuple[int, ...] = (position,)
        while len(inputs) == 1 and len(chain) < _LONGEST_CHAIN:
            position = inputs[0]
            step, inputs = steps[position], steps[position].inputs
            if step.role == "weight":
                weight = _shortened(shared_name(value.recipe[position].label for value in values))
            elif position in seen and inputs:
                chain.append(f"{step.label} (as above)")
                inputs = ()
            else:
                chain.append(step.label)
            seen.add(position)
        yield indent + ("└─ " if is_last else "├─ "), " ← ".join([*chain, ""] if weight else chain), weight
        indent += "   " if is_last else "│  "
        pending += [(source, indent, from_end == 0) for from_end, source in enumerate(reversed(inputs))]


def _shortened(name: str) -> str:
    """The folded value's own name already says where it is."""
    return name if len(name) <= _SHORT_NAME or short_name(name) == name else "…" + short_name(name)
