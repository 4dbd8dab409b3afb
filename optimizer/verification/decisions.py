"""Finds the values that can jump, because a discrete choice on the way to them rests on a rounded number."""

from collections.abc import Iterator

import torch
from torch._ops import OpOverload
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import aliases
from frostfold.graph.nodes import ancestors, arguments, dtype, is_getitem, is_tensor, operand, packet, subgraphs, walk
from frostfold.graph.program import Program
from frostfold.verification.observations import Role, Slot
from frostfold.verification.perturbation import computed_values, is_float

# From floats to floats, with steps. Any op from floats to integers or flags has steps too.
_STEPPED = ops.named(
    "round round_ floor floor_ ceil ceil_ trunc trunc_ fix sign sign_ sgn frac frac_ fmod fmod_ remainder remainder_ "
    "floor_divide floor_divide_ heaviside copysign threshold threshold_ hardshrink histc angle atan2 bernoulli "
    "grid_sampler grid_sampler_2d fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask "
    "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine "
    "fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper gt_ ge_ lt_ le_ eq_ ne_"
)
# Rounding does not change what these say.
_UNMOVED = ops.named(
    "isnan isinf isfinite isneginf isposinf zeros_like ones_like full_like new_zeros new_ones new_full"
)


def slots_that_can_jump(program: Program) -> set[Slot]:
    nodes = list(program.graph.nodes)
    computed = computed_values(nodes)
    targets = {value: target for target, value in program.written_back().items()}

    def is_decision(node: Node) -> bool:
        if bodies := subgraphs(node):
            return any(_has_steps(inner) for body in bodies for inner in walk(body.graph))
        return _has_steps(node) and not computed.isdisjoint(node.all_input_nodes)

    def affected(node: Node) -> Iterator[Node]:
        yield from node.users
        yield from aliases(ops.written_inputs(node))
        if node in targets:
            yield targets[node]

    jumping = set(ancestors(filter(is_decision, nodes), affected))
    slots = {Slot(Role.OUTPUT, index): node for index, node in enumerate(program.user_outputs())}
    slots |= {Slot(Role.INPUT, node.name): node for node in program.user_inputs}
    slots |= {Slot(Role.STATE, name): node for node, name in program.weights.items()}
    return {slot for slot, node in slots.items() if isinstance(node, Node) and node in jumping}


def _has_steps(node: Node) -> bool:
    """For an op with several results, such as `topk`, it is the node that picks the indices that has steps."""
    op = operand(node) if is_getitem(node) else node
    if not isinstance(op.target, OpOverload) or packet(op) in _UNMOVED or not any(map(is_float, op.all_input_nodes)):
        return False
    if packet(op) in _STEPPED or ops.is_opaque(op) or op.target.namespace == "quantized_decomposed":
        return True
    if arguments(op).get("rounding_mode") is not None:
        return True
    # An 8-bit float is as coarse as an integer.
    return is_tensor(node) and (not is_float(node) or dtype(node).itemsize == torch.int8.itemsize)
