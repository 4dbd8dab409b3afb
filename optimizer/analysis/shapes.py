"""Which recorded shapes may be wrong. Export takes dynamic sizes to be 2 or more, and the program then accepts 1."""

from typing import Any

from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, expression, fake, is_static, operand, packet, shape, symbols
from frostfold.graph.program import Program

_SETS_RANK = (aten.view, aten.reshape, aten._unsafe_view)


def doubtful_shapes(program: Program) -> list[Node]:
    """Slices that are shorter than recorded at size 1, squeezes that then take a dimension, and all that follows."""
    if not program.interface.ranges:
        return []
    ranges = program.interface.ranges
    may_be_one = {symbol: 1 for symbol, limits in ranges.items() if symbol.is_Symbol and limits.lower <= 2}
    other_size: set[Node] = set()
    other_rank: set[Node] = set()
    for node in program.graph.nodes:
        sources = node.all_input_nodes
        if not other_size.isdisjoint(sources) or (node.target is aten.slice.Tensor and _is_cut_short(node, may_be_one)):
            other_size.add(node)
        elif (not other_rank.isdisjoint(sources) and packet(node) not in _SETS_RANK) or _squeezes_dynamic(node):
            other_rank.add(node)
    return [node for node in program.graph.nodes if node.op != "output" and (node in other_size or node in other_rank)]


def _squeezes_dynamic(node: Node) -> bool:
    if packet(node) not in (aten.squeeze, aten.squeeze_, aten.squeeze_copy) or not (sizes := shape(operand(node))):
        return False
    dims = arguments(node).get("dim", range(len(sizes)))
    return not is_static(sizes[dim] for dim in ([dims] if isinstance(dims, int) else dims))


def _is_cut_short(node: Node, may_be_one: dict[Any, int]) -> bool:
    given = arguments(node)
    bounds = (expression(fake(v)) if isinstance(v, Node) else v for v in (given["start"], given["end"], given["step"]))
    sizes = [shape(node)[given["dim"]], shape(given["self"])[given["dim"]], *bounds]
    involved = {symbol for source in node.all_input_nodes for symbol in symbols(fake(source))} & may_be_one.keys()
    for ones in (may_be_one, *({symbol: 1} for symbol in involved)):
        values = [size if size is None or isinstance(size, int) else size.xreplace(ones) for size in sizes]
        if all(value is None or isinstance(value, int) or value.is_Integer for value in values):
            recorded, whole, *cut = (None if value is None else int(value) for value in values)
            if len(range(whole or 0)[slice(*cut)]) != recorded:
                return True
    return False
