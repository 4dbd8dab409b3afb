"""What runs a group of each kind in `frostfold.load`. A file names a kind, and never the code behind it."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from frostfold.graph.nodes import fake, operand, placeholders, subgraph, walk
from frostfold.graph.program import Program, copy_module
from frostfold.runtime.codegen import run_in_torch
from frostfold.runtime.provider import Compiled, Region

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


class Groups:
    """The provider for fusion groups. One whose kind has no backend runs as it is."""

    def __init__(self) -> None:
        self._callees: dict[Node, Any] = {}

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        for node in free:
            if isinstance(kind := kind_of_group(node), str):
                body, backend = copy_module(subgraph(operand(node)), GraphModule)[0], _backend(kind)
                run = body.forward if backend is None else backend(body, list(map(fake, placeholders(body.graph))))
                self._callees[node] = lambda body, operands, *rest, run=run, **hints: run(*operands)
        return [[node] for node in self._callees]

    def compile(self, region: Region, weights: Mapping[Node, torch.Tensor]) -> Compiled:
        return run_in_torch(region, self._callees)(weights)


def kind_of_group(node: Node) -> str | None:
    hints: Any = node.kwargs.get("hints") if node.target is hints_wrapper else None
    return hints and hints.get("kind")  # type: ignore[no-any-return]
