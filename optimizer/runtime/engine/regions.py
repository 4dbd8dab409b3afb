"""Walks a graph, lowers each op that it can, and cuts the result into regions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from frostfold.analysis import ops
from frostfold.analysis.effects import under_mode_switch, volatile_values
from frostfold.graph.nodes import arguments, aten, example, expression, fake, is_getitem, is_tensor, operand
from frostfold.graph.program import Program
from frostfold.runtime.engine import fusion
from frostfold.runtime.engine.copy_elision import without_copies
from frostfold.runtime.engine.kernels.elementwise import Elementwise
from frostfold.runtime.engine.kernels.reductions import Reduce
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import FLOATS, LOWERINGS, Builder, Shared
from frostfold.runtime.engine.lowering.encoded import Decoding, Encoded, separate_decodings
from frostfold.runtime.engine.native.language import ELEMENTS
from frostfold.runtime.engine.plan.sizes import Size, Symbol, Unsupported, evaluate, from_sympy, symbols_in
from frostfold.runtime.engine.plan.views import External, View, dense
from frostfold.runtime.engine.schedule import Schedule
from frostfold.runtime.engine.writes import Writes, destinations, is_write, viewed

#: A region without a product must have this many kernels before fusion, or torch would be done before it had begun.
FEWEST_SMALL_KERNELS = 3


@dataclass(frozen=True)
class LoweredRegion:
    """Nodes, and all that it takes to run them natively."""

    nodes: list[Node]
    schedule: Schedule
    #: How the kernels expect each tensor that they read, and leave each that they return.
    operands: dict[Node, View]
    results: dict[Node, View]
    #: The operands that the kernels write into.
    written: list[Node]
    #: The dynamic integers that the nodes read, and for each symbol the input and axis that give its value.
    integers: dict[Node, Size]
    symbols: dict[str, tuple[Node, int | None]]


class Partitioner:
    """A region is a run of ops between which torch writes nothing.

    An op that is left to torch ends the region if it reads one of its values. Otherwise it runs before the region.
    """

    def __init__(self, program: Program, fixed: Collection[Node], shared: Shared) -> None:
        self._graph, self._fixed, self._shared = program.graph, fixed, shared
        self._symbols: dict[str, Symbol] = {}
        self._origins: dict[str, tuple[Node, int | None]] = {}
        self._destinations = destinations(self._graph)
        self._volatile = volatile_values(program) if self._destinations else set()
        for node in program.user_inputs:
            self._note_symbols(node)
        self._views_on_demand: set[Node] = set()
        self._decodings: dict[Node, Decoding] = {}
        self.regions: list[LoweredRegion] = []
        #: Why an op was left to torch, unless that was simply cheaper.
        self.reasons: dict[Node, str] = {}
        self._begin()

    def _note_symbols(self, node: Node) -> None:
        value = fake(node)
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and getattr(expression(size), "is_Symbol", False) and example(size):
                name = expression(size).name
                self._symbols.setdefault(name, Symbol(name, int(example(size))))
                self._origins.setdefault(name, (node, axis))

    def _begin(self) -> None:
        self._builder = Builder(self._shared)
        self._members: dict[Node, None] = {}
        self._operands: dict[Node, View] = {}
        self._integers: dict[Node, Size] = {}
        self._writes = Writes(self._builder, self._destinations, self._volatile)

    def run(self, free: Collection[Node]) -> None:
        switched = under_mode_switch(self._graph)
        usable = set(free).difference(switched)
        self._decodings = separate_decodings(self._graph, usable, self._fixed)
        nodes = [node for node in self._graph.nodes if node.op == "call_function"]
        for node in filter(is_write, usable):
            node.replace_all_uses_with(operand(node))
        # Each reader gets its own, wherever it is. Taken from torch, such a view would be a second buffer.
        self._views_on_demand = {node for node in nodes if node in usable and self._shows_destination(node)}
        seen = self._views_on_demand.union(*(decoding.nodes for decoding in self._decodings.values()))
        for node in nodes:
            if node in seen:
                continue
            if node in usable and self._try_with_views(node):
                seen.update(node.users if isinstance(fake(node), (list, tuple)) else ())
            elif node in switched or self._ends_region(node):
                self._end()
        self._end()
        for node in reversed(nodes):
            if node in self._views_on_demand and not node.users:
                self._graph.erase_node(node)

    def _shows_destination(self, node: Node) -> bool:
        return bool(node.users) and is_tensor(node) and viewed(node) in self._destinations

    def _ends_region(self, node: Node) -> bool:
        reads_region = any(source in self._members for source in node.all_input_nodes)
        has_effects = ops.is_opaque(node) or bool(ops.written_inputs(node))
        return bool(self._members) and (reads_region or has_effects or self._writes.must_precede(node))

    def _try_with_views(self, node: Node) -> bool:
        """Together with copies of the views through which it reaches a tensor that the program copies into."""
        if self._views_on_demand.isdisjoint(node.all_input_nodes):
            return self._try(node)
        builder, copies = self._builder, {}
        args, kwargs, steps, conditions = node.args, node.kwargs, len(builder.steps), len(builder.conditions)

        def own(source: Node) -> Node:
            if source in self._views_on_demand and source not in copies:
                with self._graph.inserting_before(node):
                    copies[source] = self._graph.node_copy(source, own)
            return copies.get(source, source)

        node.args, node.kwargs = map_arg((args, kwargs), own)
        if all(self._try(copy, is_wanted=True) for copy in copies.values()) and self._try(node):
            return True
        del builder.steps[steps:], builder.conditions[conditions:]
        node.args, node.kwargs = args, kwargs
        for copy in reversed(copies.values()):
            self._members.pop(copy, None)
            self._graph.erase_node(copy)
        return False

    def _try(self, node: Node, *, is_wanted: bool = False) -> bool:
        lowering, builder = LOWERINGS.get(str(node.target)), self._builder
        if lowering is None:
            self.reasons[node] = "the engine has no kernel for it"
            return False
        steps, conditions = len(builder.steps), len(builder.conditions)
        operands = {source: builder.values[source] for source in node.all_input_nodes if source in builder.values}
        try:
            values = self._lower(node, lowering)
            self._writes.note(node, self._members, has_kernels=len(builder.steps) > steps)
        except Unsupported as reason:
            self.reasons[node] = str(reason)
            values = {}
        # A view of what torch computed is as cheap there, and would draw its other readers behind the region.
        is_outer_view = len(builder.steps) == steps and not any(
            source in self._members or source in self._fixed for source in node.all_input_nodes
        )
        if not values or (is_outer_view and not is_wanted):
            del builder.steps[steps:], builder.conditions[conditions:]
            builder.values |= operands  # padding points an operand into its own buffer
            builder.remembered.clear()  # some may rest on what was just undone
            return False
        builder.values |= values
        self._members |= dict.fromkeys(self._decodings[node].nodes if node in self._decodings else ())
        self._members |= dict.fromkeys(values)
        for item in reversed([item for item in values if item is not node]):
            node.append(item)
        return True

    def _lower(self, node: Node, lowering: Any) -> dict[Node, Any]:
        """The node's value and, if it has several results, those of its `getitem`s."""
        builder, recorded = self._builder, fake(node)
        if decoding := self._decodings.get(node):
            builder.values[decoding.nodes[-1]] = Encoded.read(builder, node, decoding.parts)
        given = map_arg(tuple(arguments(node).values()), self._value_of)
        builder.node = node
        if recorded is None:
            builder.require(ops.is_check(node), "its result is not recorded")
            return {node: lowering(builder, *given)}
        has_several = isinstance(recorded, (list, tuple))
        first = recorded[0] if has_several and recorded else recorded
        builder.sizes, builder.dtype = self._sizes(first), first.dtype
        is_storable = builder.dtype in (*FLOATS, torch.bool)
        builder.require(is_storable or ops.aliased_inputs(node), "its result is neither a float nor a flag")
        result = lowering(builder, *given)
        if not has_several:
            return {node: self._as_recorded(result, recorded)}
        builder.require(all(map(is_getitem, node.users)), "its results are used together")
        items = {item: self._as_recorded(result[item.args[1]], fake(item)) for item in node.users if item.users}
        return {node: None} | dict.fromkeys(node.users) | items

    def _as_recorded(self, view: View | None, recorded: Any) -> View:
        if view is None or view.dtype != recorded.dtype:
            raise Unsupported("one of its results has no kernel")
        sizes = self._sizes(recorded)
        self._builder.require_sizes(view.sizes, sizes)
        return view.restrided(sizes, view.strides)

    def _size(self, size: Any) -> Size:
        return from_sympy(expression(size), self._symbols)

    def _sizes(self, value: Any) -> tuple[Size, ...]:
        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.device.type == "cpu"
        if not is_plain or value.dtype not in ELEMENTS:
            raise Unsupported("it has a kind of tensor that the engine lacks")
        if value.dtype == torch.float16 and not self._shared.machine.converts_fp16:
            raise Unsupported("this processor cannot convert fp16")
        sizes = tuple(map(self._size, value.shape))
        if 0 in map(evaluate, sizes):
            raise Unsupported("a tensor is empty")
        return sizes

    def _external(self, node: Node) -> View:
        """Dense, with its dimensions in the recorded order. A tensor that arrives otherwise is copied."""
        value = fake(node)
        sizes, strides = self._sizes(value), [example(stride) or 0 for stride in value.stride()]
        buffer = External(value.dtype, 1, node)
        view = dense(buffer, sizes, sorted(range(len(sizes)), key=lambda dim: -(strides[dim] or 2**62)))
        buffer.count = view.count
        return view

    def _value_of(self, node: Node) -> Any:
        values = self._builder.values
        if node not in values:
            if node in self._fixed:
                self._sizes(fake(node))
                values[node] = weights.weight_view(self._shared, node)
            elif isinstance(fake(node), torch.SymInt):
                values[node] = self._integers[node] = self._size(fake(node))
            else:
                values[node] = self._operands[node] = self._external(node)
        return values[node]

    def _end(self) -> None:
        builder, kernels = self._builder, [step.kernel for step in self._builder.steps]
        has_product = not all(isinstance(kernel, (Elementwise, Reduce)) for kernel in kernels)
        if has_product or len(kernels) >= max(FEWEST_SMALL_KERNELS, 1):
            nodes = self._without_escaping_views(list(self._members))
            members, results = set(nodes), {}
            for node in (node for node in nodes if not members.issuperset(node.users)):
                builder.node = node
                results[node] = builder.store(self._external(node), builder.values[node])
            written = [self._operands[node] for node in self._writes.targets]
            steps = fusion.needed(builder.steps, (view.buffer for view in (*results.values(), *written)))
            # A lookup that nothing reads must still raise, so torch gets a region that has one.
            if steps and not fusion.drops_a_lookup(builder.steps, steps):
                self._add(nodes, results, without_copies(fusion.fused(steps)))
        self._begin()

    def _add(self, nodes: list[Node], results: dict[Node, View], steps: Any) -> None:
        read = {source for node in nodes for source in node.all_input_nodes}
        operands = {node: view for node, view in self._operands.items() if node in read}
        buffers = [view.buffer for view in (*operands.values(), *results.values())]
        schedule = Schedule(steps, buffers, self._builder.conditions, self._shared.machine)
        if schedule.is_in_bounds:
            integers = {node: size for node, size in self._integers.items() if node in read}
            extents = (size for view in (*operands.values(), *results.values()) for size in view.sizes)
            used = symbols_in({*schedule.bounds, *schedule.counts, *integers.values(), *extents})
            symbols = {name: origin for name, origin in self._origins.items() if name in used}
            nodes = [*self._nodes_that_read(symbols, nodes[0]), *nodes]
            written = list(self._writes.targets)
            self.regions.append(LoweredRegion(nodes, schedule, operands, results, written, integers, symbols))

    def _nodes_that_read(self, symbols: Mapping[str, tuple[Node, int | None]], first: Node) -> list[Node]:
        """Nodes that do nothing but make the inputs that give the symbols inputs of the region."""
        readers = []
        with self._graph.inserting_before(first):
            for source in dict.fromkeys(source for source, _ in symbols.values()):
                op, args = (aten.sym_size.int, (source, 0)) if is_tensor(source) else (torch.sym_int, (source,))
                readers.append(self._graph.call_function(op, args))
        return readers

    def _without_escaping_views(self, nodes: list[Node]) -> list[Node]:
        """A view that is read outside moves behind the region, so that it shares storage just as it did.

        The region keeps a copy of that node for its own readers.
        """
        members, values = set(nodes), self._builder.values
        last, inner = nodes[-1], {node: node for node in nodes}
        for node in reversed(nodes):
            if members.issuperset(node.users) or not ops.aliased_inputs(node):
                continue
            with self._graph.inserting_before(node):
                copy = inner[node] = self._graph.node_copy(node)
            values[copy] = values[node]
            node.replace_all_uses_with(copy, members.__contains__)
            members.remove(node)
            members.add(copy)
            last = inner[last] if last is node else last
            last.append(node)
        return list(inner.values())
