"""Makes a program round differently, as a right rewrite would: each result moves by a few units in the last place.

How far the outputs then move is the program's rounding noise. Unlike a run in wider precision, this needs no copy of
the weights, serves float64 and custom ops, and can be repeated until a near tie has fallen both ways.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from frostfold.analysis import ops
from frostfold.analysis.effects import under_mode_switch
from frostfold.graph.nodes import aten, dtype, fake, is_tensor, operand, packet, subgraphs

# These only move, pick or make values.
_EXACT = ops.named(
    "cat concat concatenate stack clone contiguous index index_select gather take take_along_dim embedding where "
    "masked_fill masked_fill_ masked_select masked_scatter index_put index_put_ index_copy index_copy_ index_fill "
    "scatter scatter_ slice_scatter select_scatter copy copy_ pad constant_pad_nd repeat repeat_interleave tile flip "
    "roll tril triu pixel_shuffle pixel_unshuffle upsample_nearest1d upsample_nearest2d upsample_nearest3d im2col "
    "relu relu_ abs abs_ neg neg_ clamp clamp_ clamp_min clamp_max clip hardtanh hardtanh_ relu6 nan_to_num "
    "max min amax amin aminmax maximum minimum max_pool1d max_pool2d max_pool3d max_pool2d_with_indices sort topk "
    "round round_ floor floor_ ceil ceil_ trunc trunc_ sign sign_ lift_fresh_copy detach_ fill fill_ zero_ "
    "zeros ones full eye empty scalar_tensor zeros_like ones_like full_like empty_like new_zeros new_ones new_full "
    "new_empty"
)
# These subtract from one inside, so a tiny result is as uncertain as a large one.
_CANCEL_INSIDE = ops.named("gelu log_softmax _log_softmax elu selu celu mish softplus log_sigmoid")
# The others, such as flex_attention, do not simply call their subgraphs.
_CALL_THEIR_BODIES = (
    "cond while_loop map_impl scan hints_wrapper invoke_subgraph wrap_with_autocast wrap_with_set_grad_enabled".split()
)

_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_MANTISSA_PATTERNS = {torch.float16: 1 << 10, torch.bfloat16: 1 << 7}
_PATTERNS = 1 << 12
# The usual move, in units in the last place. Half precision rounds once for each op, since its sums run in float32.
# In full precision a sum rounds at every term, in an order that each kernel chooses for itself.
_HALF_MOVE, _POINTWISE_MOVE, _SUM_MOVE = 0.5, 2.0, 8.0
# A larger weight is never copied. Moving the other operand of a product disturbs the result about as much.
_LARGEST_MOVED_WEIGHT = 1 << 18


class Perturbation:
    """Moves the floats of the modules that it is attached to.

    As in real rounding, the move depends only on the value's bits, so equal values stay equal. Values that end in
    zero bits are taken to be exact, and stay: zero, one, infinity, and in full precision every small integer.
    """

    def __init__(self) -> None:
        self.choose(seed=0, gain=1.0)

    def choose(self, seed: int, gain: float) -> None:
        """Draw other moves, `gain` times as large as usual."""
        self._draws = torch.randn(_PATTERNS, generator=torch.Generator().manual_seed(seed)) * gain
        self._tables: dict[tuple[torch.dtype, torch.device, bool], Tensor] = {}

    def attach(self, module: GraphModule) -> None:
        """Edits the module, so that each float is moved where it is computed, or else where it is first used."""
        graph = module.graph
        nodes, under_mode = list(graph.nodes), under_mode_switch(graph)
        rounding = [node for node in nodes if node not in under_mode and rounds(node)]
        computed = computed_values(nodes)
        written = {node: ops.written_inputs(node) for node in rounding}
        for node in nodes:
            if getattr(node.target, "__name__", "") in _CALL_THEIR_BODIES and node not in under_mode:
                for body in subgraphs(node):
                    self.attach(body)
        operands = {node: [source for source in node.all_input_nodes if is_float(source)] for node in rounding}
        for node in rounding:
            if packet(node) not in ops.CASTS:
                for source in operands[node]:
                    if source not in written[node]:
                        self._move_operand(node, source, is_computed=source in computed)
        for node in rounding:
            self._move_result(node, is_in_place=bool(written[node]))
        module.recompile()

    def _move_operand(self, node: Node, source: Node, *, is_computed: bool) -> None:
        if is_computed and not _sums(node):
            return
        with node.graph.inserting_before(node):
            move = self._moved_term if is_computed else self._moved_weight
            node.replace_input_with(source, node.graph.call_function(move, (source, _sums(node))))

    def _move_result(self, node: Node, *, is_in_place: bool) -> None:
        with node.graph.inserting_after(node):
            if is_in_place:
                node.graph.call_function(self._move_in_place, (node, _sums(node)))
                return
            if packet(node) in ops.CASTS:
                moved = node.graph.call_function(self._moved_cast, (node, operand(node)))
            elif packet(node) in _CANCEL_INSIDE:
                moved = node.graph.call_function(self._moved_remainder, (node, operand(node)))
            else:
                moved = node.graph.call_function(self._moved_results, (node, _sums(node)))
        node.replace_all_uses_with(moved, lambda user: user is not moved)

    def _moved_weight(self, value: Tensor, is_sum: bool) -> Tensor:
        return self._moved(value, is_sum) if value.numel() <= _LARGEST_MOVED_WEIGHT else value

    def _moved_term(self, value: Tensor, is_sum: bool) -> Tensor:
        """Terms may cancel, and leave a sum whose own last place says nothing about its error."""
        return value if value.dtype in _MANTISSA_PATTERNS else self._moved(value, is_sum)

    def _moved_results(self, results: Any, is_sum: bool) -> Any:
        return tree_map_only(Tensor, partial(self._moved, is_sum=is_sum), results)

    def _move_in_place(self, results: Any, is_sum: bool) -> None:
        tree_map_only(Tensor, lambda value: value.copy_(self._moved(value, is_sum)), results)

    def _moved_cast(self, result: Tensor, source: Tensor) -> Tensor:
        moved = self._moved(result, is_sum=False)
        if moved is result:
            return result
        return torch.where(result == source.to(result.device), result, moved, out=moved)

    def _moved_remainder(self, result: Tensor, source: Tensor) -> Tensor:
        moved = self._moved(result, is_sum=False)
        if source.dtype in _MANTISSA_PATTERNS or result.dtype != source.dtype:
            return moved
        return moved.add_((self._moved(source, is_sum=False) - source).nan_to_num_(0))

    def _moved(self, value: Tensor, is_sum: bool) -> Tensor:
        if value.layout != torch.strided:
            return value
        if value.is_complex():
            return torch.view_as_complex(self._moved(torch.view_as_real(value.resolve_conj()), is_sum))
        if value.dtype not in _BITS:
            return value
        bits = value.resolve_neg().view(_BITS[value.dtype])
        patterns = (bits & (_PATTERNS - 1)).flatten().int()
        moves = self._table(value, is_sum).index_select(0, patterns).view(bits.shape)
        return torch.add(bits, moves, out=torch.empty_like(bits)).view(value.dtype)

    def _table(self, like: Tensor, is_sum: bool) -> Tensor:
        """The move for each pattern of low bits. None reaches the exponent, so a finite value stays finite."""
        key = like.dtype, like.device, is_sum
        if key not in self._tables:
            size = _SUM_MOVE if is_sum else _POINTWISE_MOVE
            if like.dtype in _MANTISSA_PATTERNS:
                size = _HALF_MOVE
            count = _MANTISSA_PATTERNS.get(like.dtype, _PATTERNS)
            low_bits = torch.arange(_PATTERNS) % count
            moves = (low_bits + (self._draws * size).round()).clamp(1, count - 1) - low_bits
            self._tables[key] = moves.masked_fill(low_bits == 0, 0).to(like.device, _BITS[like.dtype])
        return self._tables[key]


def is_float(node: Node) -> bool:
    return is_tensor(node) and (dtype(node).is_floating_point or dtype(node).is_complex)


def rounds(node: Node) -> bool:
    """Whether the op may round. An unknown one is taken to."""
    if not isinstance(node.target, OpOverload):
        return False
    results = [value for value in tree_leaves(fake(node)) if isinstance(value, Tensor)]
    if not any(value.is_floating_point() or value.is_complex() for value in results):
        return False
    if packet(node) in ops.CASTS or packet(node) is aten.copy_:
        source = operand(node, 1 if packet(node) is aten.copy_ else 0)
        is_narrowing = is_float(source) and dtype(node).itemsize <= dtype(source).itemsize
        return is_narrowing and dtype(node) != dtype(source)
    if packet(node) in _EXACT or ops.changes_metadata(node):
        return False
    return ops.is_opaque(node) or bool(ops.written_inputs(node)) or not ops.aliased_inputs(node)


def computed_values(nodes: list[Node]) -> set[Node]:
    """Those of a graph's nodes that hold rounded results, unlike weights, inputs and views of them."""
    computed: set[Node] = set()
    for node in nodes:
        if not computed.isdisjoint(node.all_input_nodes) or subgraphs(node) or rounds(node):
            computed.add(node)
    return computed


def _sums(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise not in node.target.tags
