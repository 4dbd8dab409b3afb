"""Runs a program the way stock torch does, on its own copy of the state."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from frostfold.analysis.effects import volatile_values
from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import callers_precision, full_precision
from frostfold.graph.nodes import placeholders, results, walk
from frostfold.graph.program import Program, copy_module
from frostfold.graph.random_state import seeded
from frostfold.graph.tensors import clone_tensors, clone_together
from frostfold.runtime.executable import Executable
from frostfold.runtime.groups import Groups
from frostfold.serialization.placement import inputs_on_own_device, on_own_device
from frostfold.verification.judge import Call
from frostfold.verification.loops import StepCounter, is_loop
from frostfold.verification.low_precision import DecodedWeights, MarkedLayers
from frostfold.verification.observations import Observation, Role, Slot


class Edit(Protocol):
    """A change to the way in which a graph computes."""

    def attach(self, module: GraphModule) -> None: ...


class Runner:
    """Calls one program, which it never changes. State carries over from call to call until `reset`.

    With `as_loaded`, it runs the way `frostfold.load` does instead, but without the engine, which is checked where
    it runs: marked layers round their inputs in torch. An `edit` applies to a copy of the graph.
    """

    def __init__(
        self,
        program: Program,
        device: str,
        *,
        as_loaded: bool = False,
        edit: Edit | None = None,
        decoded: DecodedWeights | None = None,
    ) -> None:
        """`device` is the program's own, or the CPU, where any program can run. Runners may share `decoded`."""
        self._edit, self._counter, self._decoded = edit, StepCounter(), decoded
        self._placed = replace(program, device=device)
        program = on_own_device(self._placed)
        volatile = volatile_values(program)
        self._initial = {node: tensor for node, tensor in program.tensors.items() if node in volatile}
        self._own = clone_together(self._initial)
        self._program = program = replace(program, tensors=program.tensors | self._own)
        self.state = {name: self._own[node] for node, name in program.weights.items() if node in self._own}
        self.calling = CallingConvention(program)
        self._start = self._as_loaded if as_loaded else self._as_stock
        self._run = self._start()

    @property
    def has_state(self) -> bool:
        return bool(self._own or self._program.objects)

    @property
    def loop_steps(self) -> int:
        """How many steps the loops of the last call took."""
        return self._counter.steps

    def __call__(self, call: Call) -> Observation:
        """Everything that the call produced or could have changed."""
        inputs = call.case.inputs
        self._counter.start(call.most_steps)
        self.calling.check(inputs)
        inputs = inputs_on_own_device(self._placed, clone_tensors(inputs))
        device = torch.device(self._placed.device)
        precision = full_precision if call.in_full_precision else callers_precision
        with seeded(device, call.seed), precision(device):
            outputs = self._run(inputs)
        names = [node.name for node in self._program.user_inputs]
        return (
            {Slot(Role.OUTPUT, index): value for index, value in enumerate(outputs)}
            | {Slot(Role.INPUT, name): x for name, x in zip(names, inputs, strict=True) if isinstance(x, Tensor)}
            | {Slot(Role.STATE, name): value for name, value in self.state.items()}
        )

    def watch(self, names: Collection[str]) -> None:
        """Report these weights as state too, even if this program never writes them."""
        program = self._program
        self.state = {name: program.tensors[n] for n, name in program.weights.items() if name in names} | self.state

    def reset(self) -> None:
        for node, tensor in self._own.items():
            tensor.untyped_storage().copy_(self._initial[node].untyped_storage())
        if self._program.objects:
            self._run = self._start()

    def _as_loaded(self) -> Callable[[list[Any]], list[Any]]:
        """Unlike a loaded module, the executable does not copy its weights, so it writes the state that is watched."""
        program = self._program.copy()
        marked_layers = MarkedLayers(program)
        if self._decoded:
            self._decoded.put_into(program)
        executable, calling = Executable(program, [Groups(), marked_layers]), self.calling

        def run(inputs: list[Any]) -> list[Any]:
            args, kwargs = calling.unflatten_inputs(inputs)
            return calling.out_spec.flatten_up_to(executable(args, kwargs))

        return run

    def _as_stock(self) -> Callable[[list[Any]], list[Any]]:
        program = self._program
        if self._decoded:
            self._decoded.put_into(program := program.copy())
        module, order = copy_module(program.module, GraphModule)[0], placeholders(program.graph)
        self._counter.attach(module)
        if self._edit is not None:
            self._edit.attach(module)

        def run_module(values: dict[Node, Any]) -> Any:
            return module.forward(*(values[node] for node in order))

        # The graph as it was exported, with tensor subclasses, is the better reference. But it cannot be edited.
        is_edited = self._edit is not None or any(map(is_loop, walk(program.graph)))
        forward = run_module if is_edited or program.run_as_exported is None else program.run_as_exported
        others = program.other_values()
        updates, returned, outputs = program.written_back(), results(program.graph), program.user_outputs()

        def run(inputs: list[Any]) -> list[Any]:
            values: dict[Any, Any] = program.tensors | others | dict(zip(program.user_inputs, inputs, strict=True))
            values |= dict(zip(returned, forward(values), strict=True))
            for target, value in updates.items():
                values[target].copy_(values[value])
            return [values[output] if isinstance(output, Node) else output for output in outputs]

        return run
