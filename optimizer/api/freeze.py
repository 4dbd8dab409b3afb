"""`freeze`: a live module, folded, that follows its weights when they change."""

import threading
import weakref
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from frostfold.analysis import ops
from frostfold.api.prepare import prepare
from frostfold.common.errors import UnusableInput
from frostfold.common.options import Options
from frostfold.folding.evaluate import Evaluator
from frostfold.graph.nodes import ancestors, aten, fake, results
from frostfold.graph.program import Program
from frostfold.graph.tensors import by_storage, compact, is_plain, raw_bytes, with_strides
from frostfold.pipeline.repair import in_memory, until_verified
from frostfold.rewriting.passes.regions import spell_out_autocast
from frostfold.runtime.executable import Executable
from frostfold.runtime.module import InferenceModule
from frostfold.serialization.checkpoint import Sharing, match_weights, require_data
from frostfold.serialization.exported import from_exported

_version = attrgetter("_version")


def freeze(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    discard_parameters: bool = False,
    **options: Any,
) -> "FrozenModule":
    """Export, optimize and verify `module`. Takes the options of `optimize`."""
    chosen = prepare(options)
    chosen.progress("Exporting")
    exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    for name, value in (exported.constants | exported.state_dict).items():
        if not is_plain(value):
            raise UnusableInput(
                f"freeze follows plain tensors only, and '{name}' is none. Export and optimize instead."
            )
    original = replace(require_data(from_exported(exported)), weights_may_change=True)
    if original.device != "cpu" or chosen.target == "cuda":
        raise UnusableInput("freeze works on the CPU. For a GPU, export the module, then use optimize and load.")
    if torch.is_autocast_enabled("cpu"):
        spell_out_autocast(original, torch.get_autocast_dtype("cpu"))
    with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
        frozen = FrozenModule(original, chosen)
    if discard_parameters:
        frozen._forget_sources()
        _discard(module)
    return frozen


class FrozenModule(InferenceModule):
    """Shares the weights that it does not fold with the source module, and has state of its own."""

    _weights: dict[Node, Tensor]  # the current value of each of the original's weights
    _nodes: dict[str, Node]  # the original's weights, by name
    _state: dict[str, Tensor]

    def __init__(self, original: Program, options: Options) -> None:
        super().__init__()
        self._original, self._options = original, options
        self._lock = threading.Lock()
        self._is_discarding = False
        self._checksums: dict[Node, int | None] = {node: _checksum(tensor) for node, tensor in original.tensors.items()}
        self._build(original.tensors)
        self._sharing, changing = Sharing(original), _written_weights(original)
        # Export detaches the module's tensors, and a detached tensor shares its version counter.
        self._watched = {n: t for n, t in original.tensors.items() if n not in changing and not t.is_inference()}
        self._versions = list(map(_version, self._watched.values()))
        hook = register_optimizer_step_post_hook(partial(_count_fused_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A frozen module has no state dict. Save the source module's, and give it to refold.")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_stale():
            self._refold({})
        return self._executable(args, kwargs)

    def is_stale(self) -> bool:
        """Whether a weight of the source module has been written since the last fold."""
        return list(map(_version, self._watched.values())) != self._versions

    def refold(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take these weights, all or some, and recompute only what they feed. On an error, nothing changes."""
        self._refold(match_weights(self._original, self._sharing, state_dict, "The state dict", complete=False))

    def _refold(self, given: dict[Node, Tensor]) -> None:
        with self._lock, torch.autocast("cpu", enabled=False), torch.inference_mode(False), torch.no_grad():
            versions = list(map(_version, self._watched.values()))
            pairs = zip(self._watched.items(), versions, self._versions, strict=True)
            changed = {node: tensor for (node, tensor), now, before in pairs if now != before}
            differing = {node for node, new in given.items() if node in changed or self._is_new(node, new)}
            weights = self._weights | changed | {node: tensor.clone() for node, tensor in given.items()}
            if not self._update(weights, differing.union(changed), given.keys()):
                state = {self._nodes[name]: tensor for name, tensor in self._state.items()}
                self._require(self._original.weights, weights | state)
                self._build(weights | state)
            for name, tensor in self._state.items():
                if (node := self._nodes[name]) in given or node in changed:
                    tensor.copy_(weights[node])
            checksums = self._checksums | dict.fromkeys(changed)
            self._checksums = {node: checksum for node, checksum in checksums.items() if node not in given}
            self._weights, self._versions = weights, versions
            if self._is_discarding:
                self._forget_sources()

    def _is_new(self, node: Node, new: Tensor) -> bool:
        old = self._weights.get(node)
        if old is None or old.stride() != new.stride() or not torch.equal(_bits(old), _bits(new)):
            return True
        # A tensor of the source module may have been written through `.data` since it was folded.
        return node in self._checksums and self._checksums[node] != _checksum(new)

    def _build(self, weights: dict[Node, Tensor]) -> None:
        program, planned = until_verified(replace(self._original, tensors=weights), self._options, in_memory)
        nodes = {name: node for node, name in self._original.weights.items()}
        folded = planned.folded
        unchanged = {node: weights[nodes[name]] for node, name in folded.kept.items() if node not in planned.state}
        executable = Executable(program)
        executable.set_weights(program.tensors | unchanged)

        self.report, self._executable, self._weights, self._nodes = planned.report, executable, dict(weights), nodes
        self._state = {folded.kept[node]: program.tensors[node] for node in planned.state}
        self._kept = {nodes[folded.kept[node]]: node for node in unchanged}
        self._sources = {node: nodes[name] for node, name in folded.sources.items()}
        self._results = dict(zip(results(folded.recipe), folded.made, strict=True))

    def _update(self, weights: dict[Node, Tensor], changed: set[Node], given: Collection[Node]) -> bool:
        """Rerun the constant graph from the changed weights on. False if a rewrite does not hold for them."""
        if not all(map(self._original.is_in_state_dict, changed)):
            return False
        reached = ancestors((node for node, weight in self._sources.items() if weight in changed), attrgetter("users"))
        checks = {node.all_input_nodes[0] for node in reached if node.target is aten._assert_async.msg}
        wanted = [node for node in reversed(reached) if node in self._results or node in checks]
        needed = {node: self._sources[node] for node in ancestors(wanted) if node in self._sources}
        self._require(needed.values(), weights)
        evaluator = Evaluator(
            {node: weights[source] for node, source in needed.items()}, torch.device(self._options.device)
        )
        values = {
            kept: weights[node]
            for node, kept in self._kept.items()
            if node in changed or (node in given and not self._executable.only_packs(kept))
        }
        for node, value in zip(wanted, evaluator.stream(wanted), strict=True):
            if node in self._results:
                values[self._results[node]] = with_strides(value, fake(self._results[node]).stride())
            elif not value:
                return False
        self._executable.set_weights(values)
        return True

    def _require(self, needed: Iterable[Node], weights: dict[Node, Tensor]) -> None:
        if missing := [self._original.weights[node] for node in needed if node not in weights]:
            raise UnusableInput(f"The original parameters were discarded, so refold also needs {', '.join(missing)}.")

    def _forget_sources(self) -> None:
        original, self._watched, self._versions, self._is_discarding = self._original, {}, [], True
        self._weights = {node: tensor for node, tensor in self._weights.items() if not original.is_in_state_dict(node)}
        self._original = replace(
            original, tensors={node: tensor.to("meta") for node, tensor in original.tensors.items()}
        )


def _written_weights(program: Program) -> set[Node]:
    """Those that the model says it writes. One that it only returns, or shows to a custom op, follows its source."""

    def is_declared_pure(node: Node) -> bool:
        return ops.is_opaque(node) and isinstance(node.target, OpOverload) and not node.target._schema.is_mutable

    writers = (node for node in program.graph.nodes if not is_declared_pure(node))
    bases = set(ops.storage_of(*program.written_back(), *(each for n in writers for each in ops.written_inputs(n))))
    return {node for group in by_storage(program.tensors) if not bases.isdisjoint(group) for node in group}


def _count_fused_step(reference: "weakref.ref[FrozenModule]", optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers write without moving the version counters."""
    fused = [each for group in optimizer.param_groups if group.get("fused") for each in group["params"]]
    if fused and (frozen := reference()) is not None:
        stepped = {parameter.data_ptr() for parameter in fused if parameter.grad is not None and parameter.is_cpu}
        torch.autograd.graph.increment_version([t for t in frozen._watched.values() if t.data_ptr() in stepped])


def _bits(tensor: Tensor) -> Tensor:
    return raw_bytes(compact(tensor))


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bits(tensor).numpy().data)


def _discard(module: nn.Module) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(
            "This module's parameters were freed by frostfold.freeze(discard_parameters=True). Use the frozen module."
        )

    for parameter in module.parameters():
        parameter.data = parameter.new_empty(0)
    for part in module.modules():
        part.register_forward_pre_hook(refuse)
        part.register_state_dict_pre_hook(refuse)
