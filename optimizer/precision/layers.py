"""The nodes that can change precision."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, shape
from frostfold.rewriting.matchers.layers import Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter


def fp32_layers(g: Rewriter) -> list[Layer]:
    layers = (read_layer(g, node) for node in g.program.graph.nodes if node.users)
    return [layer for layer in layers if layer and dtype(layer.node) == torch.float32]


def fp32_tables(g: Rewriter) -> dict[Node, Node]:
    """Each embedding lookup that stays in the graph, with the constant fp32 table that it reads."""
    tables = {}
    for node in g.program.graph.nodes:
        if g.op(node) is aten.embedding and node not in g.constants and dtype(node) == torch.float32:
            table = node.all_input_nodes[0]
            if table in g.constants and 0 not in shape(table):
                tables[node] = table
    return tables


def is_depthwise(layer: Layer) -> bool:
    return layer.geometry.groups > 1 and shape(layer.weight)[1] == 1


def shares_weight(layer: Layer) -> bool:
    """Whether another node reads the weight too, so that it must be encoded without regard to this layer's input."""
    return len(ops.readers(layer.weight)) > 1


def run_layer(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    op: Any = layer.node.target
    result: Tensor = op(**arguments(layer.node) | {"input": x, "weight": weight, "bias": bias})
    return result
