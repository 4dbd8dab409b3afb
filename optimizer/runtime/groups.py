"""What runs a group of each kind in `frostfold.load`. A file names a kind, and never the code behind it."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import torch
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from frostfold.graph.nodes import fake, operand, placeholders, subgraph, walk
from frostfold.graph.program import copy_module

#: As for `torch.compile`: takes a group and fake example inputs, and returns a function that gives a tuple.
Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

ENTRY_POINTS = "frostfold.backends"


def _inductor(group: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    arguments = tree_leaves([(node.args, node.kwargs) for node in walk(group.graph)])
    if not all(text.isidentifier() for text in arguments if isinstance(text, str) and text):
        return group.forward  # Inductor would paste the text into its source
    is_dynamic = any(isinstance(size, torch.SymInt) for value in examples for size in getattr(value, "shape", [value]))
    return torch.compile(group.forward, fullgraph=True, dynamic=is_dynamic)


_registered: dict[str, Backend] = {"inductor": _inductor}


def register_backend(kind: str, backend: Backend) -> None:
    """Programs that are loaded from now on run their groups of this kind with `backend`."""
    _registered[kind] = backend


def _backend(kind: str) -> Backend | None:
    if kind not in _registered:
        for entry in entry_points(group=ENTRY_POINTS, name=kind):
            register_backend(kind, entry.load())
    return _registered.get(kind)


def callees_of_groups(graph: Graph) -> dict[Node, Any]:
    """For each group, a function with the signature of the op that calls it. Without a backend, it runs as it is."""
    callees = {}
    for node in graph.nodes:
        if isinstance(kind := kind_of_group(node), str):
            body, backend = copy_module(subgraph(operand(node)), GraphModule)[0], _backend(kind)
            run = body.forward if backend is None else backend(body, list(map(fake, placeholders(body.graph))))
            callees[node] = lambda body, operands, *rest, run=run, **hints: run(*operands)
    return callees


def kind_of_group(node: Node) -> str | None:
    hints: Any = node.kwargs.get("hints") if node.target is hints_wrapper else None
    return hints and hints.get("kind")  # type: ignore[no-any-return]
