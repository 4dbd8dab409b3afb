"""`freeze`: a live module, folded, that follows the module when it changes."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Unpack

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from frostfold import targets
from frostfold.analysis import ops
from frostfold.api.module_snapshot import ModuleSnapshot, in_mode, require_plain
from frostfold.api.prepare import prepare
from frostfold.api.refolding import RefoldableProgram
from frostfold.common.errors import FrostfoldError, UnusableInput, first_line
from frostfold.common.option_sets import FreezeOptions
from frostfold.common.options import Options
from frostfold.graph.calling import CallingConvention
from frostfold.graph.nodes import aten, fake
from frostfold.graph.program import Program
from frostfold.graph.tensors import by_storage, same_bits, same_layout
from frostfold.report.records import Report
from frostfold.rewriting.passes.regions import spell_out_autocast
from frostfold.runtime.module import InferenceModule
from frostfold.runtime.startup import EngineChoice, engine_choice
from frostfold.serialization.checkpoint import Sharing, match_weights
from frostfold.serialization.exported import from_exported

Call = tuple[tuple[Any, ...], dict[str, Any]]


def freeze(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    discard_parameters: bool = False,
    engine: EngineChoice = "auto",
    **options: Unpack[FreezeOptions],
) -> "FrozenModule":
    """Export, optimize and verify `module`. The result follows the module's weights from then on."""
    chosen = prepare(options, FreezeOptions)
    if not isinstance(module, nn.Module):
        raise UnusableInput(f"freeze takes a torch.nn.Module, not a {type(module).__name__}. Use optimize and load.")
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    exporter = _Exporter(dynamic_shapes, autocast, module.training, chosen, engine_choice(engine))
    frozen = FrozenModule(module, exporter.export(module, (args, kwargs or {})), exporter)
    if discard_parameters:
        frozen._forget_module()
        _discard(module)
    return frozen


@dataclass(frozen=True)
class _Exporter:
    """The circumstances under which a module was frozen, so that it can be exported under the same ones again."""

    dynamic_shapes: Any
    autocast: torch.dtype | None
    training: bool
    options: Options
    engine: EngineChoice

    def export(self, module: nn.Module, example: Call) -> Program:
        self.options.progress("Exporting")
        autocast = torch.autocast("cpu", self.autocast, enabled=self.autocast is not None)
        with in_mode(module, training=self.training), autocast:
            exported = torch.export.export(module, *example, dynamic_shapes=self.dynamic_shapes)
            for name, value in (exported.constants | exported.state_dict).items():
                require_plain(name, value)
            program = replace(from_exported(exported), weights_may_change=True)
            if program.device != "cpu" or targets.target_named(self.options.target).device != "cpu":
                raise UnusableInput(
                    "freeze works on the CPU. For a GPU, export the module, then use optimize and load."
                )
            if self.autocast is not None:
                spell_out_autocast(program, self.autocast)
        return program


class FrozenModule(InferenceModule):
    """Computes what its source module would, in the mode in which that was frozen.

    Before each call it takes up whatever has changed in the source. Each weight has the value that was set last, in
    the source or by `refold`. State that the model writes is the frozen module's own, and only `refold` sets it.
    """

    def __init__(self, source: nn.Module, exported: Program, exporter: _Exporter) -> None:
        super().__init__()
        self._exporter, self._lock = exporter, threading.Lock()
        self._snapshot: ModuleSnapshot | None = None
        with _folding_mode():
            self._adopt(source, exported, {})
        hook = register_optimizer_step_post_hook(partial(_after_optimizer_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    @property
    def report(self) -> Report:
        """Of the last time that the module was optimized."""
        return self._program.report

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A frozen module has no state dict. Save the source module's, and give it to refold.")

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            raise RuntimeError("A frozen module has no state dict. Give the weights to refold, or to its source.")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_stale():
            with self._lock, _folding_mode():
                self._catch_up({}, (args, kwargs))
        return self._program.executable(args, kwargs)

    def is_stale(self) -> bool:
        """Whether the source module has changed since the last fold."""
        return self._snapshot is not None and not self._snapshot.is_current()

    def refold(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take these weights, all or some, and recompute only what they feed. On an error, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise UnusableInput(f"refold takes a state dict, not a {type(state_dict).__name__}.")
        with self._lock, _folding_mode():
            self._catch_up(state_dict, None)

    def _adopt(self, source: nn.Module, exported: Program, carried: Mapping[str, Tensor]) -> None:
        """`carried` has the values that replace the source's, where they fit the new export."""
        names, written, sharing = exported.weights, _written_weights(exported), Sharing(exported)
        followed = {name: exported.tensors[node] for node, name in names.items() if node not in written}
        snapshot = ModuleSnapshot(source, followed)
        kept = {node: carried[name] for node, name in names.items() if name in carried and _fits(carried[name], node)}
        program = replace(exported, tensors=exported.tensors | kept)
        self._program = RefoldableProgram(program, self._exporter.options, self._exporter.engine)
        self._sharing, self._snapshot = sharing, snapshot
        #: The weights whose values are not the source's.
        self._overridden = set(kept)

    def _catch_up(self, state_dict: Mapping[str, Tensor], call: Call | None) -> None:
        """Takes what has changed in the source, and over that, `state_dict`."""
        earlier = self._snapshot
        snapshot, changed = None, {}
        if earlier is not None:
            snapshot = earlier.retaken()
            changed = snapshot.changed_since(earlier)
            if not snapshot.has_structure_of(earlier) or not self._can_take(changed, state_dict):
                self._export_again(snapshot.module, changed, call)
                snapshot, changed = self._snapshot, {}
        program = self._program
        given = self._matched(state_dict)
        followed = {program.nodes[name]: tensor for name, tensor in changed.items()}
        new = {node: _resolved(tensor) for node, tensor in followed.items() if node not in given}
        for node, tensor in given.items():
            is_known = node in program.weights and node not in followed and node not in program.state
            if not is_known or not same_bits(program.weights[node], tensor):
                new[node] = tensor.clone()
        if new:
            program.update(new)
        self._snapshot = snapshot
        self._overridden = self._overridden.difference(followed).union(given)

    def _matched(self, state_dict: Mapping[str, Tensor]) -> dict[Node, Tensor]:
        return match_weights(self._program.original, self._sharing, state_dict, "The state dict", complete=False)

    def _can_take(self, changed: Mapping[str, Tensor], state_dict: Mapping[str, Tensor]) -> bool:
        """Whether the exported graph still fits each changed weight, unless `state_dict` has another value for it."""
        nodes = self._program.nodes
        misfits = {nodes[name] for name, tensor in changed.items() if not _fits(tensor, nodes[name])}
        if not misfits or not state_dict:
            return not misfits
        try:
            return misfits <= self._matched(state_dict).keys()
        except UnusableInput:
            return False

    def _export_again(self, source: nn.Module, changed: Mapping[str, Tensor], call: Call | None) -> None:
        """The state, and what `refold` has set, carry over."""
        program = self._program
        try:
            exported = self._exporter.export(source, _example_like(program.original, call))
        except FrostfoldError:
            raise
        except Exception as error:
            raise UnusableInput(
                f"The module has changed, and torch cannot export it on the first example: {first_line(error)}. "
                "Freeze it again."
            ) from error
        current, names = program.weights | program.state, program.original.weights
        own = self._overridden | (_written_weights(program.original) & program.state.keys())
        self._adopt(source, exported, {names[node]: current[node] for node in own if names[node] not in changed})

    def _forget_module(self) -> None:
        self._snapshot = None
        self._program.forget_sources()


@contextmanager
def _folding_mode() -> Iterator[None]:
    """Folded weights must not depend on the modes that the caller happens to be in."""
    with torch.autocast("cpu", enabled=False), torch.inference_mode(False), torch.no_grad():
        yield


def _resolved(tensor: Tensor) -> Tensor:
    """The tensor itself, unless the source has moved to another device or holds a lazy conjugate."""
    return tensor.cpu().resolve_conj().resolve_neg()


def _fits(tensor: Tensor, placeholder: Node) -> bool:
    expected = fake(placeholder)
    is_alike = (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    return is_alike and same_layout(tensor.shape, tensor.stride(), expected.stride())


def _example_like(program: Program, call: Call | None) -> Call:
    """The program's example in the dtypes of `call`, since a module that was converted is called with other ones."""
    example: Call = program.interface.example
    if call is not None:
        calling = CallingConvention(program)
        pairs = zip(calling.flatten(*example), calling.flatten(*call), strict=True)
        flat = [old.to(new.dtype) if torch.is_tensor(old) and torch.is_tensor(new) else old for old, new in pairs]
        example = calling.unflatten_inputs(flat)
    return example


def _written_weights(program: Program) -> set[Node]:
    """Those that the model says it writes. One that it only returns, or shows to a custom op, follows its source."""

    def is_declared_pure(node: Node) -> bool:
        return ops.is_opaque(node) and isinstance(node.target, OpOverload) and not node.target._schema.is_mutable

    # An embedding with `max_norm` clips its table in place, which is still a weight that is trained and loaded.
    nodes = (node for node in program.graph.nodes if node.target is not aten.embedding_renorm_.default)
    writers = (node for node in nodes if not is_declared_pure(node))
    written = [target for writer in writers for target in ops.written_inputs(writer)]
    bases = set(ops.storage_of(*program.written_back(), *written))
    return {node for group in by_storage(program.tensors) if not bases.isdisjoint(group) for node in group}


def _after_optimizer_step(reference: "weakref.ref[FrozenModule]", optimizer: torch.optim.Optimizer, *_: Any) -> None:
    frozen = reference()
    if frozen is not None and frozen._snapshot is not None:
        frozen._snapshot.count_fused_step(optimizer)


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
