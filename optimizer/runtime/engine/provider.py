"""The engine as a provider."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import volatile_values
from frostfold.analysis.liveness import functional_twins
from frostfold.graph.pool import Pool
from frostfold.graph.program import Program
from frostfold.runtime.engine import memory
from frostfold.runtime.engine.calls import NativeRegion
from frostfold.runtime.engine.lowering.builder import Shared
from frostfold.runtime.engine.native.machine import this_machine
from frostfold.runtime.engine.native.threads import launcher_for
from frostfold.runtime.engine.plan.sizes import round_up
from frostfold.runtime.engine.plan.views import Constant
from frostfold.runtime.engine.regions import LoweredRegion, Partitioner
from frostfold.runtime.provider import Region


class Engine:
    """Takes every op that it has kernels for, and keeps a packed copy of each weight that those read."""

    def __init__(self, pool: Pool | None = None) -> None:
        """Engines with one `pool` hold equal constants once."""
        self.machine, self._pool = this_machine(), pool
        self._launcher = launcher_for(self.machine)
        self._lowered: dict[Node, LoweredRegion] = {}
        self._constants: dict[Constant, Tensor] = {}
        #: The tensor that each constant was filled from, so that regions that share one fill it once.
        self._sources: dict[Constant, weakref.ref[Tensor]] = {}
        self._restorable: dict[Node, Constant] = {}
        self._assumptions: dict[Node, set[Callable[[Tensor], bool]]] = {}
        #: For each weight that kernels assume something of, whether that holds.
        self._is_as_assumed: dict[Node, bool] = {}
        #: Why an op was left to torch, unless that was simply cheaper.
        self.reasons: dict[Node, str] = {}

    def claim(self, program: Program, free: Sequence[Node]) -> list[list[Node]]:
        # After an op such as `t_`, a node's recorded sizes no longer hold.
        if program.device != "cpu" or any(map(ops.changes_metadata, program.graph.nodes)):
            return []
        available = set(free)
        for node, twin in functional_twins(program).items():
            if node in available:
                node.target = twin
        fixed = program.tensors.keys() - volatile_values(program)
        shared = Shared(self.machine, {node: program.tensors[node] for node in fixed}, program.weights_may_change)
        partitioner = Partitioner(program, fixed, shared)
        partitioner.run(available)
        shared.weights = {}  # the fills keep `shared` alive
        self.reasons = partitioner.reasons
        self._assumptions = shared.assumptions
        self._lowered = {region.nodes[0]: region for region in partitioner.regions}
        return [region.nodes for region in partitioner.regions]

    def _restoring(self, region: Region) -> dict[Node, Constant]:
        constants = self._lowered[region.nodes[0]].schedule.constants
        return {constant.weight: constant for constant in constants if constant.weight and constant.restore}

    def packs(self, region: Region) -> list[Node]:
        return list(self._restoring(region))

    def unpack(self, weight: Node) -> Tensor:
        constant = self._restorable[weight]
        return _restored(constant, self._constants[constant])

    def compile(self, region: Region, weights: Mapping[Node, Tensor]) -> NativeRegion:
        lowered, restoring = self._lowered[region.nodes[0]], self._restoring(region)
        self._fill([each for each in lowered.schedule.constants if self._is_stale(each, weights)], weights)
        self._restorable |= restoring
        constants = {constant: self._constants[constant] for constant in lowered.schedule.constants}
        getters: dict[Node, Callable[[], Tensor]] = {
            node: partial(_restored, restoring[node], constants[restoring[node]])
            if node in restoring
            else weights[node].detach
            for node in region.weights
        }
        for node in self._assumptions.keys() & weights.keys():
            self._is_as_assumed[node] = all(holds(weights[node]) for holds in self._assumptions[node])
        is_usable = all(self._is_as_assumed.get(node, True) for node in region.weights)
        return NativeRegion(region, lowered, constants, getters, self._launcher if is_usable else None)

    def _is_stale(self, constant: Constant, weights: Mapping[Node, Tensor]) -> bool:
        if constant not in self._constants:
            return True
        given = weights.get(constant.weight) if constant.weight else None
        return given is not None and self._sources[constant]() is not given

    def _fill(self, constants: list[Constant], weights: Mapping[Node, Tensor]) -> None:
        """In one block and in the order of use, so that prefetching past a layer's weight fetches the next one's."""
        sizes = [constant.count * constant.dtype.itemsize for constant in constants]
        block, start = memory.allocate(sum(round_up(size, memory.ALIGNMENT) for size in sizes)), 0
        for constant, size in zip(constants, sizes, strict=True):
            filled = block[start : start + size].view(constant.dtype)
            constant.fill(filled, None if constant.weight is None else weights[constant.weight])
            if constant.weight is not None:
                self._sources[constant] = weakref.ref(weights[constant.weight])
            self._constants[constant] = filled if self._pool is None else self._pool.constant(filled)
            if self._constants[constant] is filled:  # otherwise another program holds it, and its place is used again
                start += round_up(size, memory.ALIGNMENT)


def _restored(constant: Constant, stored: Tensor) -> Tensor:
    assert constant.restore is not None
    return constant.restore(stored)
