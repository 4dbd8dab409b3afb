"""Runs constant nodes, on the CPU or a GPU, and frees each value after its last use."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.sizes import MIB
from frostfold.folding.blocks import Pending, is_blockwise
from frostfold.graph.devices import full_precision
from frostfold.graph.nodes import ancestors, arguments, module_path

#: Rules ask for small values again and again, and these are remembered.
SMALL = MIB // 16


class Evaluator:
    """Weights go to the device as they are needed, and results come back to the CPU one by one."""

    def __init__(self, weights: Mapping[Node, torch.Tensor], device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.remembered: dict[Node, torch.Tensor] = {}

    def value(self, node: Node) -> torch.Tensor:
        return next(self.stream([node]))

    def blocks(self, node: Node) -> Iterator[torch.Tensor]:
        """The value in pieces, for a caller that only looks it through."""
        value = next(self._stream([node]))
        return value.blocks() if isinstance(value, Pending) else iter([value])

    def stream(self, wanted: Sequence[Node]) -> Iterator[torch.Tensor]:
        return map(self._on_cpu, self._stream(wanted))

    def _on_cpu(self, value: Any) -> Any:
        with full_precision(self.device):
            if isinstance(value, Pending):
                return value.whole()
            return value.cpu() if isinstance(value, torch.Tensor) else value

    def _stream(self, wanted: Sequence[Node]) -> Iterator[Any]:
        order = ancestors(wanted, lambda node: [] if node in self.remembered else node.all_input_nodes)
        inputs = {node: [] if node in self.remembered else node.all_input_nodes for node in order}
        readers = Counter([*wanted, *(source for sources in inputs.values() for source in sources)])
        live: dict[Node, Any] = {}

        def take(node: Node, reader: Node | None = None) -> Any:
            """The node's value, for one of its readers or for the caller. The last to take it frees it."""
            readers[node] -= 1
            if isinstance(live[node], Pending):
                can_wait = live[node].can_wait_for(reader) if reader else readers[node] == 0
                if not can_wait:
                    live[node] = self._on_cpu(live[node])
            return live[node] if readers[node] else live.pop(node)

        pending = iter(order)
        for target in wanted:
            with full_precision(self.device):
                while target not in live:
                    node = next(pending)
                    live[node] = self._value(node, {source: take(source, node) for source in inputs[node]})
            yield take(target)

    def _value(self, node: Node, operands: dict[Node, Any]) -> Any:
        if self.device.type == "cpu" and is_blockwise(node):
            return Pending(node, operands, self._compute)
        result = self._compute(node, operands)
        if isinstance(result, torch.Tensor) and result.layout == torch.strided and node.op != "placeholder":
            result = result.resolve_conj().resolve_neg()
            if result.untyped_storage().nbytes() <= SMALL:
                self.remembered[node] = result.cpu()
        return result

    def _compute(self, node: Node, operands: dict[Node, Any]) -> Any:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, Node):
                return operands[argument]
            return self.device if isinstance(argument, torch.device) else argument

        try:
            if node in self.remembered:
                return self.remembered[node].to(self.device)
            if node.op == "placeholder":
                return self.weights[node].to(self.device)
            args: Any = map_aggregate(node.args, resolve)
            kwargs = {name: map_aggregate(argument, resolve) for name, argument in node.kwargs.items()}
            if not node.all_input_nodes and isinstance(node.target, OpOverload) and "device" in arguments(node):
                kwargs["device"] = self.device
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except torch.OutOfMemoryError as error:
            raise UnusableInput(f"{self.device} ran out of memory at '{node.name}'. Try --device cpu.") from error
        except (RuntimeError, IndexError) as error:
            where = f" in {module_path(node)}" if module_path(node) else ""
            raise UnusableInput(f"Constant '{node.name}'{where} cannot be computed: {first_line(error)}") from error
