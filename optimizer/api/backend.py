"""`torch.compile(model, backend="frostfold")`: each graph that Dynamo captures is frozen on its first call."""

import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from frostfold.api.captured import Captured, CapturedModule
from frostfold.api.freeze import FrozenModule, freeze
from frostfold.api.prepare import prepare
from frostfold.common.errors import InputRejected, UnusableInput, first_line
from frostfold.common.option_sets import FreezeOptions

#: A float argument is compiled in. After this many values of them, further ones are left to torch.
_MOST_VARIANTS = 8


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], *, options: FreezeOptions | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `freeze`."""
    if mode is not None:
        raise UnusableInput(f"frostfold has no mode '{mode}'. It takes the options of freeze, as options={{...}}.")
    prepare(options or {}, FreezeOptions)
    captured = Captured(graph, example_inputs)
    return graph.forward if captured.needs_autograd else CompiledGraph(captured, options or {})


class CompiledGraph:
    """Dynamo uses one graph for all modules of a class, and passes the weights in. Each set of them is frozen apart."""

    def __init__(self, captured: Captured, options: FreezeOptions) -> None:
        self._captured, self._options, self._lock = captured, options, threading.Lock()
        #: The positions of the arguments that are frozen. One that turns out to be state becomes an input for good.
        self._weights = set(captured.weights)
        #: By the identities of the parameters, and then by the values of the floats.
        self._frozen: dict[Hashable, dict[Hashable, tuple[CapturedModule, FrozenModule]]] = {}
        self._has_failed = False

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            found = None if self._has_failed else self._frozen_for(args)
        if found is not None:
            module, frozen = found
            try:
                return frozen(*module.inputs_among(args))
            except InputRejected:  # before anything ran: export admits fewer sizes than Dynamo
                pass
        return self._captured.graph.forward(*args)

    def _frozen_for(self, args: Sequence[Any]) -> tuple[CapturedModule, FrozenModule] | None:
        variants, floats = self._variants(args), tuple(repr(args[each].item()) for each in self._captured.floats)
        if floats in variants:
            module, _ = variants[floats]
            if not (replaced := module.follow(args)):
                return variants[floats]
            self._weights -= replaced
        elif len(variants) == _MOST_VARIANTS:
            return None
        try:
            variants[floats] = self._freeze(args)
        except Exception as error:  # Dynamo traces more than torch.export does
            self._has_failed = True
            warnings.warn(f"frostfold leaves a graph to torch: {first_line(error)}", RuntimeWarning, stacklevel=2)
            return None
        return variants[floats]

    def _variants(self, args: Sequence[Any]) -> dict[Hashable, tuple[CapturedModule, FrozenModule]]:
        """They go as soon as one of their parameters does."""
        parameters: list[Tensor] = [args[position] for position in self._captured.parameters]
        key = tuple(map(id, parameters))
        if key not in self._frozen:
            self._frozen[key] = {}
            for parameter in parameters:
                weakref.finalize(parameter, _forget, weakref.ref(self), key)
        return self._frozen[key]

    def _freeze(self, args: Sequence[Any]) -> tuple[CapturedModule, FrozenModule]:
        """A frozen module has its own copy of the state, where the caller must see each write."""
        module = CapturedModule(self._captured, self._weights, args)
        frozen = freeze(module, module.inputs_among(args), dynamic_shapes=module.dynamic_shapes(), **self._options)
        if state := module.positions_of(_state_of(frozen)):
            self._weights -= state
            return self._freeze(args)
        return module, frozen


def _state_of(frozen: FrozenModule) -> Collection[str]:
    program = frozen._program
    return [name for name, node in program.nodes.items() if node in program.state]


def _forget(reference: "weakref.ref[CompiledGraph]", key: Hashable) -> None:
    if (compiled := reference()) is not None:
        compiled._frozen.pop(key, None)
