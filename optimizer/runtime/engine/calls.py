"""Calls a region's native code, or torch where that code does not apply."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from frostfold.graph.tensors import outermost_first, with_strides
from frostfold.runtime.codegen import Function, callee_of, run_in_torch
from frostfold.runtime.engine import memory
from frostfold.runtime.engine.lowering.builder import Step
from frostfold.runtime.engine.native.threads import Launcher
from frostfold.runtime.engine.plan.sizes import evaluate
from frostfold.runtime.engine.plan.views import Constant, dense_strides
from frostfold.runtime.engine.planner import Plan, Planner
from frostfold.runtime.engine.regions import LoweredRegion
from frostfold.runtime.provider import Measured, Region, Work

_MOST_PLANS = 1024
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class _Packed:
    unpack: Callable[[], Tensor]


def _with_unpacked(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(_Packed, lambda weight: weight.unpack(), (args, kwargs))
    return op(*args, **kwargs)


class NativeRegion:
    """Safe to call from several threads. Its results are always new tensors.

    Torch computes the call instead if an input has another dtype or an unforeseen size, if something is tracing it, if
    a kernel gives up, or if an input that is written has gaps or overlaps another. The error, or the pattern of NaNs,
    is then torch's own.
    """

    def __init__(
        self,
        region: Region,
        lowered: LoweredRegion,
        constants: Mapping[Constant, Tensor],
        weights: Mapping[Node, Callable[[], Tensor]],
        launcher: Launcher | None,
    ) -> None:
        """Without a launcher, torch computes every call."""
        self.region, self.lowered = region, lowered
        self._constants, self._weights, self._launch = constants, weights, launcher
        self._planner = Planner(region, lowered, constants)
        self._written = [at for at, node in enumerate(lowered.operands) if node in lowered.written]
        self._steps = len(lowered.schedule.calls)
        self._plans: dict[Hashable, Plan | None] = {}
        self._output_orders: dict[Hashable, list[list[int]]] = {}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        plan = self._plan(inputs)
        if plan is None:
            return self._kept_in_torch(*inputs)
        vars(self).pop("_kept_in_torch", None)  # so that one odd call does not double the weights for good
        if plan.layout_key is not None:
            return self._with_torchs_layouts(plan, inputs)
        results = self._run(plan, inputs)
        return self._in_torch(*inputs) if results is None else results

    def native(self, inputs: Sequence[Any]) -> list[Tensor] | None:
        """None if torch would compute this call."""
        plan = self._plan(inputs)
        return None if plan is None else self._run(plan, inputs)

    @cached_property
    def _in_torch(self) -> Function:
        """Unpacks each weight as it is read. That is slow, but needs little memory."""
        readers = [node for node in self.region.nodes if not self._weights.keys().isdisjoint(node.all_input_nodes)]
        callees = {node: partial(_with_unpacked, callee_of(node)) for node in readers}
        return run_in_torch(self.region, callees)({node: _Packed(unpack) for node, unpack in self._weights.items()})

    @cached_property
    def _kept_in_torch(self) -> Function:
        """Inputs that the kernels cannot take tend to come again, so this keeps the weights unpacked."""
        # In a thread of its own, where no tracer is active that would record the unpacking or fake its results.
        with ThreadPoolExecutor(1) as untraced:
            weights = untraced.submit(lambda: {node: unpack() for node, unpack in self._weights.items()}).result()
        return run_in_torch(self.region)(weights)

    def _run(self, plan: Plan, inputs: Sequence[Any], stamps: int = 0) -> list[Tensor] | None:
        assert self._launch is not None
        if self._written and self._writes_overlap(plan, inputs):
            return None
        table = plan.table
        operands = [inputs[at] if layout is None else layout.new().copy_(inputs[at]) for at, layout in plan.operands]
        results = [layout.new() for layout in plan.results]
        bases = [0, memory.arena(table.arena_bytes), *(tensor.data_ptr() for tensor in operands + results)]
        threads = torch.get_num_threads() if table.is_worth_sharing else 1
        return results if self._launch(table.address, self._steps, bases, threads, stamps) else None

    def _writes_overlap(self, plan: Plan, inputs: Sequence[Any]) -> bool:
        """Whether an operand that is written shares memory with another."""
        starts, spans = [inputs[at].data_ptr() for at, _ in plan.operands], plan.spans
        for written in self._written:
            for other, start in enumerate(starts):
                if -spans[other] < start - starts[written] < spans[written] and other != written:
                    return True
        return False

    def _with_torchs_layouts(self, plan: Plan, inputs: Sequence[Any]) -> Sequence[Any]:
        """Torch's results follow the layout of their inputs. The first such call runs in torch, to learn how."""
        orders = self._output_orders.get(plan.layout_key)
        if orders is None or (results := self._run(plan, inputs)) is None:
            results = self._in_torch(*inputs)
            self._output_orders[plan.layout_key] = [outermost_first(result.stride()) for result in results]
            return results
        pairs = zip(results, orders, strict=True)
        return [with_strides(result, dense_strides(result.shape, order)) for result, order in pairs]

    def _plan(self, inputs: Sequence[Any]) -> Plan | None:
        if self._launch is None or _is_traced():
            return None
        key = tuple(map(_signature, inputs))
        if None in key:
            return None
        try:
            return self._plans[key]
        except KeyError:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            plan = self._plans[key] = self._planner.plan(key)
            return plan

    def profile(self, inputs: Sequence[Any]) -> Measured | None:
        plan, stamps = self._plan(inputs), np.zeros(self._steps + 1, np.int64)
        start = time.perf_counter()
        if plan is None or (results := self._run(plan, inputs, stamps.ctypes.data)) is None:
            return None
        seconds = np.diff(stamps) * (time.perf_counter() - start) / max(stamps[-1] - stamps[0], 1)
        pairs = zip(self.lowered.schedule.steps, seconds.tolist(), strict=True)
        return Measured(results, [_work_of(step, taken, plan.symbols) for step, taken in pairs])


def _work_of(step: Step, seconds: float, symbols: Mapping[str, int]) -> Work:
    kernel = step.kernel
    sizes = (kernel.flops, kernel.weight_bytes, sum(view.bytes_reached for view in kernel.activations))
    return Work(step.node, kernel.label, seconds, *(evaluate(size, symbols) for size in sizes))


def _signature(value: Any) -> Hashable | None:
    """None for a value whose memory the kernels cannot simply read."""
    if type(value) in _PLAIN_TYPES:
        is_plain = value.is_cpu and value.layout is torch.strided and not value.is_neg() and not value.is_nested
        return (value.shape, value.stride(), value.dtype) if is_plain else None
    return value if type(value) is int else None


def _is_traced() -> bool:
    """A tracer must see torch's ops, or it would record the results as constants."""
    if torch.compiler.is_dynamo_compiling():
        return True
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack() or state._get_tracing_state() or state._are_functorch_transforms_active()
    )
