"""What a number format is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.fx import Node

from frostfold.graph.scratch import Scratch
from frostfold.precision.observers import MinMax
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule

#: The name of the precision that every layer starts in.
FP32 = "fp32"
#: Computes a layer's result from its input.
LayerFunction = Callable[[Tensor], Tensor]


class Fit(Protocol):
    """What calibration settled for one layer in one format. The report shows its `str`."""

    def statistics(self) -> Mapping[str, Tensor]:
        """The tensors that the layer is built from, by name. Each becomes a weight of the program."""


@dataclass(frozen=True)
class Calibrated:
    """A fit, with the placeholder that holds each of its statistics."""

    fit: Any
    statistics: Mapping[str, Node]


@dataclass(frozen=True)
class Benchmark:
    """A kernel to be timed on made-up data. Benchmarks with equal keys take equally long."""

    key: str
    set_up: Callable[[], list[Callable[[], Any]]]
    #: A large layer is timed on a part. The whole takes this many times as long.
    scale: float = 1.0


class Trial(Protocol):
    """Runs single layers in a format, as `frostfold.load` would, so that `auto` can weigh its error and its time."""

    #: The share of a layer's time that the format must save. A timing leaves out epilogues and neighbours' casts.
    least_saving: float

    def function(
        self, layer: Layer, weight: Tensor, bias: Tensor | None, fit: Any, scratch: Scratch | None
    ) -> LayerFunction:
        """With `scratch`, it must keep nothing large in memory between calls."""

    def benchmark(self, layer: Layer, fit: Any) -> Benchmark | None:
        """None if this processor has no kernel for the format."""


class Format(Protocol):
    """A way to store and compute fp32 layers in fewer bits. Derive from it to get the defaults.

    A format only adds nodes. Those that encode a weight fold, and those that decode it stay in the graph. So a file
    holds ATen ops, which are right on any processor, and a mark tells `load` which kernel may replace them.
    """

    #: What `--precision` takes, in lower case.
    name: str
    #: The relative L2 error that it may cost if `--max-error` is not given.
    default_budget: float = 0.02
    #: Whether it needs real inputs, from which `fit` then learns.
    needs_calibration: bool = False
    #: These clean up between layers, once all are converted.
    rules: tuple[Rule, ...] = ()
    #: `auto` chooses among the formats that have one.
    trial: Trial | None = None

    def calibrates(self, layer: Layer) -> bool:
        """Whether calibration should observe this layer's input."""
        return self.needs_calibration

    def fit(self, layer: Layer, weight: Tensor, observer: MinMax) -> Fit | None:
        """None if the format cannot serve the layer with what the observer saw."""
        return None

    def layer(self, g: Rewriter, layer: Layer, calibrated: Calibrated | None) -> Node:
        """Build the layer in this format, with an fp32 result, or raise `Refusal`."""

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node | None:
        """The same for a lookup in a constant table. None leaves it as it is."""
        return None
