"""Rewrites each layer to the format that was chosen for it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from frostfold.graph.nodes import aten, byte_size, module_path, shape
from frostfold.precision.format import FP32, Format
from frostfold.precision.layers import fp32_layers, fp32_tables
from frostfold.report.records import LayerPrecision
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.matchers.layers import LAYERS, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, Rule

NAME = "precision"


@dataclass(frozen=True)
class Choice:
    """The format of one layer or table, with what calibration and the estimates found for it."""

    format: Format
    fit: Any = None
    error: float | None = None
    microseconds_saved: float | None = None


@dataclass(frozen=True)
class Conversion:
    """The choices for one plan, by the names of nodes. A choice of None keeps a layer in fp32 on purpose."""

    choices: Mapping[str, Choice | None]

    def apply(self, g: Rewriter) -> list[LayerPrecision]:
        tables = fp32_tables(g)
        weights = tables | {layer.node: layer.weight for layer in fp32_layers(g)}
        shapes = {node: list(shape(weights[node])) for node in g.program.graph.nodes if node in weights}
        chosen = {node: choice for node in shapes if (choice := self.choices.get(node.name))}

        def convert(g: Rewriter, node: Node) -> Replacement:
            if node not in chosen:
                return None
            if node in tables:
                return chosen[node].format.embedding(g, node, tables[node])
            layer = read_layer(g, node)
            return None if layer is None else chosen[node].format.layer(g, layer, chosen[node].fit)

        # Each reader of a shared weight encodes it, and the clean-up then merges the equal copies.
        readers = Counter(weights[node] for node in chosen)
        with g.borrowing(sum(byte_size(weight) * (count - 1) for weight, count in readers.items())):
            run_to_fixed_point(g, (Rule(NAME, LAYERS | {aten.embedding}, False, convert),))
        records = [self._record(node, sizes) for node, sizes in shapes.items()]
        tidying = dict.fromkeys(rule for choice in chosen.values() for rule in choice.format.rules)
        run_to_fixed_point(g, (*rules.CLEANUP, *tidying))
        return records

    def _record(self, node: Node, sizes: list[int]) -> LayerPrecision:
        place, choice = (node.name, module_path(node), sizes), self.choices.get(node.name)
        if choice is None or not node._erased:
            was_weighed = choice is None and node.name in self.choices
            return LayerPrecision(*place, FP32, "", *([0.0, 0.0] if was_weighed else []))
        scheme = "" if choice.fit is None else str(choice.fit)
        return LayerPrecision(*place, choice.format.name, scheme, choice.error, choice.microseconds_saved)
