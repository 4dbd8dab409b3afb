"""Rewrites each layer to the format that was chosen for it."""

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from frostfold.graph.nodes import aten, module_path, shape
from frostfold.graph.program import Program
from frostfold.precision.format import FP32, Calibrated, Format
from frostfold.precision.layers import fp32_layers, fp32_tables
from frostfold.precision.sensitivity import Sensitivity
from frostfold.report.records import LayerPrecision
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.matchers.layers import LAYERS, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, Rule

NAME = "precision"


class Conversion:
    """The formats that one plan's layers are to get. Making it adds the calibrated statistics to the program."""

    def __init__(self, g: Rewriter, choices: Mapping[str, Format], sensitivity: Sensitivity | None) -> None:
        self._tables = fp32_tables(g)
        weights = self._tables | {layer.node: layer.weight for layer in fp32_layers(g)}
        self._weight_shapes = {node: list(shape(weights[node])) for node in g.program.graph.nodes if node in weights}
        self._formats = {node: choices[node.name] for node in self._weight_shapes if node.name in choices}
        self._tradeoffs = sensitivity.tradeoffs if sensitivity else {}

        fits = sensitivity.fits if sensitivity else {}
        self._calibrated: dict[Node, Calibrated] = {}
        for node, number_format in self._formats.items():
            if fit := fits.get(node.name, {}).get(number_format.name):
                named = fit.statistics().items()
                stored = {name: _add_weight(g.program, f"{node.name}_{name}", tensor) for name, tensor in named}
                self._calibrated[node] = Calibrated(fit, stored)

    def apply(self, g: Rewriter) -> list[LayerPrecision]:
        """`g` must be newer than this conversion, so that it knows the statistics for constants."""
        run_to_fixed_point(g, (Rule(NAME, LAYERS | {aten.embedding}, False, self._convert),))
        records = [self._record(node) for node in self._weight_shapes]
        tidying = dict.fromkeys(rule for each in self._formats.values() for rule in each.rules)
        run_to_fixed_point(g, (*rules.CLEANUP, *tidying))
        return records

    def _convert(self, g: Rewriter, node: Node) -> Replacement:
        if node not in self._formats:
            return None
        if node in self._tables:
            return self._formats[node].embedding(g, node, self._tables[node])
        layer = read_layer(g, node)
        return None if layer is None else self._formats[node].layer(g, layer, self._calibrated.get(node))

    def _record(self, node: Node) -> LayerPrecision:
        is_converted = node._erased and node in self._formats
        precision = self._formats[node].name if is_converted else FP32
        scheme = str(self._calibrated[node].fit) if is_converted and node in self._calibrated else ""
        error = saved = None
        if tradeoff := self._tradeoffs.get(node.name):
            times, error = tradeoff.microseconds, tradeoff.errors[precision]
            saved = round(times[FP32] - times[precision], 1) if precision in times else None
        return LayerPrecision(node.name, module_path(node), self._weight_shapes[node], precision, scheme, error, saved)


def _add_weight(program: Program, name: str, tensor: Tensor) -> Node:
    tensor = tensor.contiguous()
    value = program.fakes.tensor(tensor, tensor.shape, tensor.stride())
    node = program.add_buffer(name, value, before=program.user_inputs[0])
    program.tensors[node] = tensor
    return node
