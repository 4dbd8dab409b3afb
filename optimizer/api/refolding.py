"""An optimized program that takes new weights by running its constant graph again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.common.errors import UnusableInput
from frostfold.common.options import Options
from frostfold.folding.evaluate import Evaluator
from frostfold.graph.nodes import ancestors, aten, fake, results
from frostfold.graph.program import Program
from frostfold.graph.tensors import with_strides
from frostfold.pipeline.repair import until_verified
from frostfold.pipeline.sinks import InMemory
from frostfold.runtime.startup import EngineChoice, start


class RefoldableProgram:
    """Weights are named by the placeholders of `original`, the program before any rewrite.

    It shares the weights that it does not fold with whoever gave them, and has its own copy of the state.
    """

    #: The values that were last folded.
    weights: dict[Node, Tensor]
    #: For each weight that may be written: its placeholder in the optimized program, and the copy that is written.
    _state: dict[Node, tuple[Node, Tensor]]

    def __init__(self, original: Program, options: Options, engine: EngineChoice) -> None:
        self.original, self._options, self._engine = original, options, engine
        self.nodes = {name: node for node, name in original.weights.items()}
        self._keeps_sources = True
        self._optimize(dict(original.tensors))

    @property
    def state(self) -> dict[Node, Tensor]:
        """The weights that the program or its caller may write."""
        return {node: tensor for node, (_, tensor) in self._state.items()}

    def update(self, changed: Mapping[Node, Tensor]) -> None:
        """Takes new values for some weights. On an error, nothing changes."""
        weights = self.weights | dict(changed)
        values = self._recomputed(weights, changed)
        if values is None:
            weights |= {node: tensor for node, tensor in self.state.items() if node not in changed}
            self._require(self.original.weights, weights)
            self._optimize(weights)
        else:
            for node, (placeholder, tensor) in self._state.items():
                if node in changed:
                    values[placeholder] = tensor.copy_(changed[node])
            # Even a weight that was written in place must be given again, since the engine may hold a packed copy.
            self.executable.set_weights(values)
            self.weights = weights
        if not self._keeps_sources:
            self.forget_sources()

    def forget_sources(self) -> None:
        """Lets go of the state dict's tensors, now and after each update, except those that the program reads."""
        self._keeps_sources, original = False, self.original
        self.weights = {node: tensor for node, tensor in self.weights.items() if not original.is_in_state_dict(node)}
        blanks = {node: tensor.to("meta") for node, tensor in original.tensors.items()}
        self.original = replace(original, tensors=blanks)

    def _optimize(self, weights: dict[Node, Tensor]) -> None:
        program, planned = until_verified(replace(self.original, tensors=weights), self._options, InMemory())
        folded = planned.folded
        kept = {self.nodes[name]: placeholder for placeholder, name in folded.kept.items()}
        shared = {node: placeholder for node, placeholder in kept.items() if placeholder not in planned.state}
        tensors = program.tensors | {placeholder: weights[node].detach() for node, placeholder in shared.items()}
        executable = start(replace(program, tensors=tensors, weights_may_change=True), self._engine)

        self.report, self.executable = planned.report, executable
        self.weights = weights
        self._shared = shared
        self._state = {node: (kept[node], program.tensors[kept[node]]) for node in kept if node not in shared}
        # The constant graph's placeholders with their weights, and its results with their places in the program.
        self._sources = {source: self.nodes[name] for source, name in folded.sources.items()}
        self._results = dict(zip(results(folded.constant_graph), folded.folded_weights, strict=True))

    def _recomputed(self, weights: dict[Node, Tensor], changed: Mapping[Node, Tensor]) -> dict[Node, Tensor] | None:
        """The program's weights that the changed ones feed. None if a rewrite may not hold for the new values."""
        # Rewrites may rest on the value of any weight outside the state dict.
        if not all(map(self.original.is_in_state_dict, changed)):
            return None
        reached = ancestors((source for source, node in self._sources.items() if node in changed), attrgetter("users"))
        checks = {node.all_input_nodes[0] for node in reached if node.target is aten._assert_async.msg}
        wanted = [node for node in reversed(reached) if node in self._results or node in checks]
        needed = {source: self._sources[source] for source in ancestors(wanted) if source in self._sources}
        self._require(needed.values(), weights)
        given = {source: weights[node] for source, node in needed.items()}
        values = {placeholder: weights[node] for node, placeholder in self._shared.items() if node in changed}
        for node, value in zip(
            wanted, Evaluator(given, torch.device(self._options.device)).stream(wanted), strict=True
        ):
            if node in self._results:
                placeholder = self._results[node]
                values[placeholder] = with_strides(value, fake(placeholder).stride())
            elif not value:
                return None
        return values

    def _require(self, needed: Iterable[Node], weights: Mapping[Node, Tensor]) -> None:
        names = self.original.weights
        if missing := [names[node] for node in needed if node not in weights]:
            raise UnusableInput(f"The original parameters were discarded, so refold also needs {', '.join(missing)}.")
