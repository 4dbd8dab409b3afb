"""Dissolves `no_grad` and `autocast` regions, so that what is inside can fold.

Autocast becomes explicit casts. Which ones is observed, op by op, from torch's own autocast at work on fake tensors.
"""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from frostfold.analysis import ops
from frostfold.analysis.dtypes import SureDtypes
from frostfold.analysis.effects import has_data_dependent_size, is_kept
from frostfold.common.errors import UnusableInput
from frostfold.common.op_traits import Trait
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import aten, device_override, dtype, fake, has, inherit_origin, is_tensor, operand, subgraph
from frostfold.graph.program import Program
from frostfold.graph.subgraphs import can_inline, inline, outline
from frostfold.rewriting.journal import Journal

NAME = "inline-region"
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast

Casts = dict[Node, torch.dtype]


def inline_regions(program: Program, journal: Journal) -> None:
    pending = list(reversed(program.graph.nodes))
    layers: set[Node] = set()  # those that ran under autocast
    while pending:
        call = pending.pop()
        if call.target not in (_GRAD_MODE, _AUTOCAST) or is_kept(call):
            continue
        position = 1 if call.target is _GRAD_MODE else 4
        body, operands = subgraph(operand(call, position)), call.args[position + 1 :]
        if not can_inline(call, body):
            continue
        plan = _plan_casts(program, call.args[:3], body) if call.target is _AUTOCAST else {}
        if plan is None or not journal.allows(NAME, call):
            continue
        settings = call.args[:position]
        with journal.recording(NAME, call):
            copies = inline(call, body, operands)
            _carry_out(program.fakes, plan, copies, settings)
        layers.update(copies[node] for node in plan if has(node, Trait.ONE_DTYPE))
        pending += [copy for copy in reversed(copies.values()) if isinstance(copy, Node) and not copy._erased]
    if layers:
        _cast_unsure_operands(program, layers)


def _cast_unsure_operands(program: Program, layers: set[Node]) -> None:
    """An example that is already in half precision shows no cast, but autocast would cast a caller's fp32."""
    dtypes = SureDtypes(program)
    for node in list(program.graph.nodes):
        if node in layers and dtype(node).itemsize == 2:
            unsure = (source for source in node.all_input_nodes if is_tensor(source) and source not in dtypes)
            _insert_casts(program.fakes, node, dict.fromkeys(unsure, dtype(node)))
            for source in node.all_input_nodes:
                dtypes.add(source)
        dtypes.add(node)


def spell_out_autocast(program: Program, low: torch.dtype) -> None:
    """For a program that was exported under the caller's autocast, which leaves no trace in the graph."""
    plan = _plan_casts(program, ("cpu", low, True), program.module)
    if plan is None:
        raise UnusableInput("This model cannot be frozen under the caller's autocast. Enter autocast in its forward.")
    _carry_out(program.fakes, plan, {node: node for node in program.graph.nodes}, ("cpu", low, True, False))


def _carry_out(
    fakes: Fakes, plan: dict[Node, Casts | None], copies: dict[Node, Any], settings: tuple[Any, ...]
) -> None:
    # Last first: wrapping a node replaces it, and its readers must still find it.
    for inner, casts in reversed(plan.items()):
        if casts is None:
            _wrap_alone(copies[inner], settings)
        else:
            _insert_casts(fakes, copies[inner], {copies[source]: to for source, to in casts.items()})


def _plan_casts(program: Program, settings: tuple[Any, ...], body: GraphModule) -> dict[Node, Casts | None] | None:
    """The casts of each node, or None for one that must stay under autocast. None if the region must stay whole."""
    device, low, enabled = settings
    nodes = [node for node in body.graph.nodes if node.op == "call_function"]
    on_device = any(
        is_tensor(node) and (device_override(node) or program.device).startswith(device) for node in body.graph.nodes
    )
    if not enabled or not on_device:
        return {}
    if program.device != "cpu" or any(has_data_dependent_size(node) or ops.switches_mode(node) for node in nodes):
        return None
    plan = {node: _observe(program.fakes, node, low) for node in nodes}
    stuck = [node for node, casts in plan.items() if casts is None]
    if stuck and (len(nodes) == 1 or not all(map(is_tensor, stuck))):
        return None
    return plan


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, Any, list[torch.dtype]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        dtypes = [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if dtypes:
            self.calls.append((func, args[0] if args else None, dtypes))
        return result


def _observe(fakes: Fakes, node: Node, low: Any) -> Casts | None:
    """The casts of its inputs after which an op does without autocast what it did with it. None if there are none."""
    if node.target is _AUTOCAST and node.args[0] == "cpu" and node.args[1] is not None:
        return {}  # an inner region overrides the outer one
    if ops.is_opaque(node):
        return None
    if not isinstance(node.target, OpOverload) or ops.is_check(node) or ops.changes_metadata(node):
        return {}
    inputs = {
        source: fakes.copy(fake(source)) if is_tensor(source) else fake(source) for source in node.all_input_nodes
    }

    def trace(casts: Casts, enabled: bool) -> list[tuple[Any, Any, list[torch.dtype]]]:
        with fakes.active():
            given = inputs | {source: inputs[source].to(to) for source, to in casts.items()}
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            with torch.autocast("cpu", low, enabled, cache_enabled=False), _Recorder() as recorder:
                node.target(*args, **kwargs)  # type: ignore[operator]
        return list(recorder.calls)

    def reproduces(casts: Casts, calls: list[tuple[Any, Any, list[torch.dtype]]]) -> bool:
        try:
            return [(op, dtypes) for op, _, dtypes in trace(casts, False)] == [(op, dtypes) for op, _, dtypes in calls]
        except RuntimeError:  # mixed dtypes, which autocast had reconciled
            return False

    observed = trace({}, True)
    casts: Casts = {}
    for position, (op, first, dtypes) in enumerate([*observed, (None, None, [])]):
        if reproduces(casts, observed[position:]):
            return casts
        source = next((source for source, value in inputs.items() if value is first), None)
        if op is not aten._to_copy.default or source is None:
            break
        casts[source] = dtypes[0]
    return None


def _insert_casts(fakes: Fakes, node: Node, casts: Casts) -> None:
    for source, to in casts.items():
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(aten._to_copy.default, (source,), {"dtype": to})
        cast.meta["val"] = fakes.infer(aten._to_copy.default, cast.args, cast.kwargs)
        inherit_origin(cast, node)
        node.replace_input_with(source, cast)


def _wrap_alone(node: Node, settings: tuple[Any, ...]) -> None:
    outline([node], lambda body, operands: (_AUTOCAST, (*settings, body, *operands), {}))
