"""A program made ready to run on this machine, whose weights can be exchanged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_unflatten

from frostfold.analysis import ops
from frostfold.analysis.effects import volatile_values
from frostfold.graph.calling import CallingConvention
from frostfold.graph.program import Program
from frostfold.runtime.codegen import Function, compile_steps
from frostfold.runtime.provider import Packer, Provider, Region

#: Takes the weights that an executable will hold on to, and gives the tensors to hold in their place.
Adopt = Callable[[dict[Node, Tensor]], dict[Node, Tensor]]


@dataclass(frozen=True)
class _Bound:
    """Replaced as a whole, so that a call in another thread sees either the old weights or the new."""

    #: The value of each placeholder that is no input, and what runs each region.
    values: dict[Node | Region, Any]
    run: Function


class Executable:
    """Takes the program over, and edits it. Each provider in turn claims what it wants, and torch runs the rest.

    Weights are known by the names of their placeholders, so those of any copy of the program will do.
    """

    def __init__(self, program: Program, providers: Sequence[Provider] = (), adopt: Adopt = dict) -> None:
        self.calling = CallingConvention(program)
        self.providers = providers
        #: Each region, with its provider.
        self.regions = _claimed(program, providers)
        self.steps = _steps(program, list(self.regions))
        self.inputs = program.user_inputs
        self._placeholders = {node.name: node for node in program.inputs}
        self._compiled_weights = {weight for region in self.regions for weight in region.weights}
        self._output_count = len(program.user_outputs())
        #: The user's outputs, then each tensor to write back, followed by its new value.
        self.outputs = [*program.user_outputs(), *(value for pair in program.written_back().items() for value in pair)]
        self._bind = compile_steps(self.steps, self.inputs, self.outputs, {})
        # Autograd's bookkeeping of views is half the cost of a small op. Custom ops and regions may rely on it.
        is_plain = not any(map(ops.is_opaque, program.graph.nodes))
        self._dispatch: Any = torch._C._AutoDispatchBelowADInplaceOrView if is_plain else torch.no_grad
        self._packers = _packers(self.regions)
        held = adopt({node: tensor for node, tensor in program.tensors.items() if node not in self._packers})
        self._bound = self._rebound(program.other_values(), program.tensors | held, list(self.regions))

    @property
    def values(self) -> Mapping[Node | Region, Any]:
        return self._bound.values

    def weight(self, node: Node) -> Tensor:
        """One that only a provider holds is unpacked for this."""
        node = self._placeholders[node.name]
        return self._packers[node].unpack(node) if node in self._packers else self.values[node]

    def is_compiled_in(self, weight: Node) -> bool:
        """Whether a provider was given the weight, and so may not notice a write to it."""
        return self._placeholders[weight.name] in self._compiled_weights

    def set_weights(self, weights: Mapping[Node, Tensor]) -> None:
        """Takes those that have changed, even if they were written in place."""
        changed = {self._placeholders[node.name]: tensor.detach() for node, tensor in weights.items()}
        regions = [region for region in self.regions if not changed.keys().isdisjoint(region.weights)]
        self._bound = self._rebound(self.values, changed, regions)

    def _rebound(self, old: Mapping[Any, Any], given: dict[Node, Tensor], regions: list[Region]) -> _Bound:
        values = {**old, **{node: tensor for node, tensor in given.items() if node not in self._packers}}
        with torch.no_grad(), torch._C._DisableAutocast():
            for region in regions:
                known = (node for node in region.weights if node in given or node in values)
                weights = {node: given[node] if node in given else values[node] for node in known}
                values[region] = self.regions[region].compile(region, weights)
        return _Bound(values, self._bind(values))

    def bound_to(self, replacements: Mapping[Any, Any]) -> Function:
        """The program with other values for some placeholders, or other functions for some regions."""
        return self._bind({**self.values, **replacements})

    def run(self, function: Function, flat: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), torch._C._DisableAutocast(), self._dispatch():
            values = function(*flat)
            updates = values[self._output_count :]
            for target, value in zip(updates[::2], updates[1::2], strict=True):
                target.copy_(value)
        return values[: self._output_count]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flat = self.calling.flatten(args, kwargs)
        self.calling.check(flat)
        try:
            outputs = self.run(self._bound.run, flat)
        except (RuntimeError, TypeError) as error:
            self.calling.blame_dtypes(flat, error)
            raise
        return tree_unflatten(outputs, self.calling.out_spec)


def _claimed(program: Program, providers: Sequence[Provider]) -> dict[Region, Provider]:
    claims: list[tuple[Sequence[Node], Provider]] = []
    taken: set[Node] = set()
    for provider in providers:
        free = [node for node in program.graph.nodes if node.op == "call_function" and node not in taken]
        for nodes in provider.claim(program, free):
            if not nodes or not taken.isdisjoint(nodes):
                raise ValueError(f"{type(provider).__name__} claims a region that is empty, or not free.")
            claims.append((nodes, provider))
            taken.update(nodes)
    fixed = program.tensors.keys() - volatile_values(program) if claims else ()
    return {Region.of(nodes, fixed): provider for nodes, provider in claims}


def _steps(program: Program, regions: list[Region]) -> list[Node | Region]:
    """The nodes in order, with each region in the place of its last node."""
    owners = {node: region for region in regions for node in region.nodes}
    steps: list[Node | Region] = []
    ready: set[Node] = set()
    for node in program.graph.nodes:
        region = owners.get(node)
        if region is None or node is region.nodes[-1]:
            if not ready.issuperset(region.inputs if region else node.all_input_nodes):
                raise ValueError(f"'{node.name}' reads a value of a region that has not ended.")
            steps.append(region or node)
            ready.update(region.nodes if region else [node])
    return steps


def _packers(regions: Mapping[Region, Provider]) -> dict[Node, Packer]:
    """The weights that nothing reads as they were given, each with a provider that can unpack it."""
    packers: dict[Node, Packer] = {}
    packed_for: set[tuple[Node, Node]] = set()
    for region, provider in regions.items():
        if isinstance(provider, Packer):
            members = set(region.nodes)
            for weight in provider.packs(region):
                packers[weight] = provider
                packed_for.update((weight, reader) for reader in weight.users if reader in members)
    return {
        weight: packer
        for weight, packer in packers.items()
        if all((weight, reader) in packed_for for reader in weight.users)
    }
