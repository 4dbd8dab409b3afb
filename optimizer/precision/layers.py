"""The nodes that can change precision."""

import torch
from torch.fx import Node

from frostfold.graph.nodes import aten, dtype, shape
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
