"""A program made ready to be timed, as stock torch or as `frostfold.load` runs it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from frostfold.analysis.effects import volatile_values
from frostfold.graph.calling import CallingConvention
from frostfold.graph.devices import finishing
from frostfold.graph.program import Program
from frostfold.graph.tensors import clone_tensors, clone_together
from frostfold.runtime.executable import Executable
from frostfold.runtime.module import LoadedProgram
from frostfold.runtime.profile import measure
from frostfold.runtime.provider import Work
from frostfold.runtime.startup import EngineChoice
from frostfold.serialization.exported import to_exported
from frostfold.serialization.placement import inputs_on_own_device, on_own_device


@dataclass(frozen=True)
class Contestant:
    """One call of a program, on its own copy of the state and of the inputs."""

    call: Callable[[], Any]
    #: Undoes what calls have written. Without it a cache would fill up, and each call would do other work.
    rewind: Callable[[], None]
    #: Runs the same kernels on the same state, one step at a time.
    executable: Callable[[], Executable]
    inputs: list[Any]
    device: str

    def seconds_of_a_call(self) -> float:
        self.rewind()
        start = time.perf_counter()
        self.call()
        return time.perf_counter() - start

    def kernels(self, calls: int) -> list[Work]:
        return measure(self.executable(), self.inputs, self.device, calls, self.rewind)


def in_stock_torch(program: Program, inputs: list[Any]) -> Contestant:
    """As `torch.export.load(path).module()` runs it."""
    placed, volatile = on_own_device(program), volatile_values(program)
    names = {node.name for node in volatile}
    state = clone_together({node: tensor for node, tensor in placed.tensors.items() if node.name in names})
    placed = replace(placed, tensors=placed.tensors | state)
    own = inputs_on_own_device(program, clone_tensors(inputs))
    args, kwargs = CallingConvention(program).unflatten_inputs(own, builtin_only=True)
    # Torch still checks the sizes. The export's further guards may read a cache's fields, which is a tuple here.
    interface = replace(placed.interface, example=(args, kwargs), guards=[])
    module = to_exported(replace(placed, interface=interface, device="cpu")).module()  # "cpu" moves nothing again
    call = finishing(partial(module, *args, **kwargs), program.device)
    rewind = _rewinder(program, list(state.values()), own)
    return Contestant(call, rewind, cache(lambda: Executable(placed.copy())), own, program.device)


def as_loaded(program: Program, inputs: list[Any], engine: EngineChoice = "auto") -> Contestant:
    module = LoadedProgram(on_own_device(program), engine=engine)
    executable, own = module._executable, inputs_on_own_device(program, clone_tensors(inputs))
    args, kwargs = executable.calling.unflatten_inputs(own)
    call = finishing(partial(module, *args, **kwargs), program.device)
    state = [executable.weight(node) for node in volatile_values(program).intersection(program.tensors)]
    return Contestant(call, _rewinder(program, state, own), lambda: executable, own, program.device)


def _rewinder(program: Program, state: list[Tensor], inputs: list[Any]) -> Callable[[], None]:
    volatile = volatile_values(program)
    written = [value for node, value in zip(program.user_inputs, inputs, strict=True) if node in volatile]
    storages = [value.untyped_storage() for value in (*state, *written) if isinstance(value, Tensor)]
    initial = {storage: storage.clone() for storage in dict.fromkeys(storages)}

    def rewind() -> None:
        for storage, content in initial.items():
            storage.copy_(content)

    return rewind
