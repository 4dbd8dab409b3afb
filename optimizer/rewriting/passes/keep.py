"""`--keep`: marks the nodes and weights that nothing may fold or rewrite."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch.fx import Node

from frostfold.common.errors import UnusableInput, suggestion
from frostfold.graph import marks
from frostfold.graph.nodes import module_paths, walk
from frostfold.graph.program import Program


def mark_kept(program: Program, keep: Iterable[str | Callable[[Node], bool]]) -> None:
    weights, inputs = program.weights, set(program.user_inputs)
    nodes = [node for node in walk(program.graph) if node.op == "call_function" or node in weights or node in inputs]
    for selector in keep:
        if isinstance(selector, str):
            names = {node: names_of(node, weights.get(node)) for node in nodes}
            chosen = [node for node in nodes if any(matches(name, selector) for name in names[node])]
            if not chosen:
                hint = suggestion(selector, {name for known in names.values() for name in known})
                raise UnusableInput(f"--keep '{selector}' matches no weight, module or node.{hint}")
        else:
            chosen = list(filter(selector, nodes))
        for node in chosen:
            marks.KEPT.set(node, True)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def names_of(node: Node, weight: str | None) -> set[str]:
    """A node answers to its own name, its weight's name, and every module around it."""
    paths = [path.split(".") for path in ([weight] if weight else module_paths(node))]
    return {node.name, *(".".join(parts[:end]) for parts in paths for end in range(1, len(parts) + 1))}
