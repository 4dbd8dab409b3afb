"""The seam under `frostfold.load`: a provider claims parts of a graph, and compiles each with its weights."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor
from torch.fx import Node

from frostfold.graph.program import Program

#: Takes a region's inputs, and returns its outputs, both in order.
Compiled = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that one provider computes. It runs in the place of the last, so nothing else may read one before that."""

    nodes: list[Node]
    #: What the nodes read from outside: the weights that no call changes, and everything else.
    weights: list[Node]
    inputs: list[Node]
    #: The nodes that something outside reads.
    outputs: list[Node]

    @classmethod
    def of(cls, nodes: Sequence[Node], fixed_weights: Collection[Node]) -> "Region":
        members = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in members)
        return cls(
            list(nodes),
            [source for source in sources if source in fixed_weights],
            [source for source in sources if source not in fixed_weights],
            [node for node in nodes if not members.issuperset(node.users)],
        )


class Provider(Protocol):
    """One is made for each program that is loaded, so it may remember things between `claim` and `compile`."""

    def claim(self, program: Program, free: Sequence[Node]) -> Iterable[Sequence[Node]]:
        """The nodes of each region, in the graph's order. `free` has the ops that no earlier provider took."""

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> Compiled:
        """Is called again whenever one of the region's weights is replaced. What it returned before must stay valid."""


@runtime_checkable
class Packer(Protocol):
    """A provider that keeps weights in a form of its own, so that the originals can go.

    Its `compile` gets a packed weight only at first, and when that weight has changed.
    """

    def packs(self, region: Region) -> Collection[Node]:
        """The region's weights that it neither holds on to nor needs again."""

    def unpack(self, weight: Node) -> Tensor:
        """The weight as it was last given."""


@dataclass(frozen=True)
class Work:
    """One run of a kernel: the node that it is there for, its time and, if known, what it had to do."""

    node: Node
    kernel: str
    seconds: float
    flops: int = 0
    weight_bytes: int = 0
    other_bytes: int = 0


@dataclass(frozen=True)
class Measured:
    results: Sequence[Any]
    kernels: list[Work]


@runtime_checkable
class Profiled(Protocol):
    """A compiled region that can time its own kernels."""

    def profile(self, inputs: Sequence[Any]) -> Measured | None:
        """None if torch would compute this call."""


_registered: dict[str, Callable[[], Provider]] = {}


def register_provider(name: str, make: Callable[[], Provider]) -> None:
    """Programs that are loaded from now on offer their ops to it, after fusion groups and before our own providers."""
    _registered[name] = make


def registered_providers() -> list[Provider]:
    return [make() for make in _registered.values()]
