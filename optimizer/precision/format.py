"""What a number format is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.fx import Node

from frostfold.graph.scratch import Scratch
from frostfold.precision.costs import Processor, Rates
from frostfold.precision.observers import MinMax
from frostfold.rewriting.matchers.layers import Layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Rule

#: The name of the precision that every layer starts in.
FP32 = "fp32"
#: Computes a layer's result from its input.
LayerFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Specimen:
    """A layer with its values, and what calibration saw of its input."""

    layer: Layer
    weight: Tensor
    bias: Tensor | None
    observer: MinMax
    #: Holds what a format derives from the weight, so that memory stays bounded.
    scratch: Scratch


class Format(Protocol):
    """A way to store and compute fp32 layers in fewer bits. Derive from it to get the defaults.

    A format only adds nodes. Those that encode a weight fold, and those that decode it stay in the graph. So a file
    holds ATen ops, which are right on any processor, and `load` replaces those that it has a kernel for.
    """

    #: What `--precision` takes, in lower case.
    name: str
    #: The relative L2 error that it may cost if `--max-error` is not given.
    default_budget: float = 0.02
    #: Whether `fit` learns from real inputs, and whether the format cannot do without them.
    uses_calibration: bool = False
    needs_calibration: bool = False
    #: Takes the tables, the layers that this format does not suit, and after calibration the most sensitive ones.
    finer: Format | None = None
    #: The names of rules that would leave the weights harder to encode. They are skipped.
    spoiled_by: tuple[str, ...] = ()
    #: These clean up between layers, once all are converted.
    rules: tuple[Rule, ...] = ()

    def suits(self, layer: Layer) -> bool:
        """Whether `auto` may choose it for this layer, and whether the layer need not go to the `finer` format."""
        return True

    def fit(self, specimen: Specimen) -> Any:
        """Whatever `layer` and `emulate` need to know from calibration. The report shows its `str`."""
        return None

    def layer(self, g: Rewriter, layer: Layer, fit: Any) -> Node:
        """Build the layer with an fp32 result, or raise `Refusal`. `fit` is None if nothing was learned."""

    def embedding(self, g: Rewriter, node: Node, table: Node) -> Node | None:
        """The same for a lookup in a constant table. None leaves it as it is."""
        return None

    def rates(self, processor: Processor, layer: Layer) -> Rates | None:
        """How fast `frostfold.load` runs the layer. `auto` chooses among the formats that have this and `emulate`."""
        return None

    def emulate(self, specimen: Specimen, fit: Any) -> LayerFunction | None:
        """The layer in torch, with all the rounding that it may get."""
        return None
