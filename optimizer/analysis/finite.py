"""Which values hold no NaN and no infinity, short of overflow."""

import math
from collections.abc import Iterable

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from frostfold.analysis import ops
from frostfold.common.op_traits import Trait, has_trait
from frostfold.graph.nodes import (
    arguments,
    aten,
    dtype,
    fake,
    has,
    is_getitem,
    is_static,
    is_tensor,
    op_name,
    operand,
    packet,
    shape,
)

_NORMS = ops.named("layer_norm rms_norm group_norm")
_PRODUCTS = ops.named("mul mul_ matmul mm bmm")
_BOUNDED = ops.named("sigmoid sigmoid_ hardsigmoid hardsigmoid_ tanh tanh_ softmax _softmax sin cos")
_RELABELS = ops.TRUE_VIEWS | ops.RESHAPES


def finite_values(graph: Graph, weights: Iterable[Node], inputs: Iterable[Node]) -> set[Node]:
    """All that follows from these placeholders being finite and of ordinary magnitude."""
    weights = set(weights)
    finite = weights.union(inputs)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if _keeps_finite(node, finite, weights):
            finite.add(node)
        elif any(len(view.users) > 1 or view.op == "placeholder" for view in ops.storage_of(*ops.written_inputs(node))):
            return set()  # it may spoil a value that others read
    return finite


def _keeps_finite(node: Node, finite: set[Node], weights: set[Node]) -> bool:
    if is_tensor(node) and not (dtype(node).is_floating_point or dtype(node).is_complex):
        return True
    if not isinstance(node.target, OpOverload):
        return (is_getitem(node) and node.args[0] in finite) or (not ops.is_opaque(node) and not is_tensor(node))
    given = arguments(node)
    if not isinstance(fake(node), (list, tuple)) and not is_tensor(node):
        return not node.all_input_nodes or packet(node) is aten.sym_size
    leaves = tree_leaves(given)
    if not all(
        leaf in finite if isinstance(leaf, Node) else not isinstance(leaf, float) or math.isfinite(leaf)
        for leaf in leaves
    ):
        return False
    if is_tensor(node) and dtype(node).itemsize < 4 and dtype(node) != torch.bfloat16:
        return False  # fp16 overflows in ordinary use
    if packet(node) is aten.mean:
        sizes = shape(operand(node))
        reduced = [sizes[dim] for dim in given.get("dim") or range(len(sizes))] if sizes else []
        return is_static(reduced) and 0 not in reduced
    if packet(node) in _PRODUCTS:  # powers of an activation soon overflow
        factors = (leaf for leaf in leaves if is_tensor(leaf) and dtype(leaf).is_floating_point)
        return sum(not _is_bounded(factor, weights) for factor in factors) < 2
    if packet(node) in _NORMS:
        return given["eps"] is None or given["eps"] > 0
    if packet(node) in (aten.div, aten.div_):
        return isinstance(given["other"], (int, float)) and abs(given["other"]) > 1e-6
    if has_trait(op_name(node.target).rstrip("_"), Trait.KEEPS_FINITE) or packet(node) in ops.CASTS:
        return True
    return packet(node) in _RELABELS and node.target is not aten.view.dtype


def _is_bounded(node: Node, weights: set[Node]) -> bool:
    while packet(node) in _RELABELS:
        node = operand(node)
    squashes = has(node, Trait.LIBRARY_LAYER) and arguments(node).get("attr") in ("sigmoid", "tanh")
    return node in weights or packet(node) in _BOUNDED or squashes
