"""A lifted graph with its weights and its calling convention: what every step reads and edits."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from frostfold.files.provenance import Provenance
from frostfold.files.stamps import FileStamp
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import ORIGIN_KEYS, add_placeholder, device_override, placeholders, results, subgraph
from frostfold.graph.objects import PickledObject
from frostfold.graph.pytrees import Structure
from frostfold.graph.tensors import clone_together

WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_COPIED_META = ("val", "unbacked_bindings", *ORIGIN_KEYS)


class Uncompiled(GraphModule):
    """Owns a graph and its subgraphs without generating Python for them, which costs more than most passes."""

    def recompile(self) -> Any:
        return None

    def print_readable(self, *args: Any, **kwargs: Any) -> str:
        return ""


@dataclass(frozen=True)
class Interface:
    """How a program is called: the nesting of its arguments and results, and the inputs that it admits.

    Rewrites never change it. Only `--pin` and `split`, which make a program that is called differently, replace it.
    """

    in_spec: Structure
    out_spec: Structure
    argument_names: list[str] | None
    #: The range of each dynamic size, by its sympy expression.
    ranges: dict[Any, Any]
    #: Python expressions over the inputs' sizes, which hold for every call that the export admits.
    guards: list[str]
    #: The sample call, as (args, kwargs), on the CPU.
    example: Any = None
    #: The sample call as it is saved. Torch checks guards only if there is one, so it is kept even if it is unopened.
    stored_example: memoryview | None = None
    namedtuple_fields: dict[str, list[str]] = field(default_factory=dict)
    module_names: tuple[str, ...] = ()


@dataclass
class Program:
    """Frostfold's form of an `ExportedProgram`: an fx graph, its signature, its weights and its interface.

    These hold between passes:

    - The graph is lifted. Each weight is a placeholder, and `inputs` has a spec for every placeholder.
    - `outputs` has a spec for each result of the graph, by position.
    - Each node's `meta["val"]` is its value without data, and all of them belong to `fakes`.
    - Weights are plain dense tensors. Copies of a program share them, so no pass writes to one.
    - The graph and the weights are on the CPU, whatever `device` says. Only `on_own_device` makes a program that
      is not, to be run and not edited.
    """

    module: GraphModule
    inputs: dict[Node, InputSpec]
    outputs: list[OutputSpec]
    #: The value of each weight. A folded weight has none until it is evaluated.
    tensors: dict[Node, torch.Tensor]
    interface: Interface
    fakes: Fakes
    #: The names of torch's verifiers that the graph satisfies, such as "TRAINING" or "ATEN".
    dialects: list[str]
    #: Whether the weights of the state dict may be replaced later, so that no rewrite can rest on their values.
    weights_may_change: bool = False
    #: The device that the program is meant to run on. Nodes that belong elsewhere have a `DEVICE_OVERRIDE` mark.
    device: str = "cpu"
    #: The arguments of custom ops that are not tensors.
    objects: dict[Node, PickledObject] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)

    # These describe the file that the program was read from.
    name: str = "model"
    #: The names of the weights that another program of the same model writes.
    shared_state: frozenset[str] = frozenset()
    fingerprint: str | None = None
    #: Extra files, which are written back unchanged.
    other_members: dict[str, memoryview] = field(default_factory=dict)
    #: The files that the weights are mapped from, a checkpoint included.
    mapped_files: tuple[FileStamp, ...] = ()

    # These describe the graph as it was read, so a copy, which is made to be edited, has neither.
    #: The graph's JSON, which spares encoding it again for a summary.
    encoded_graph: Any = None
    #: If tensor subclasses were taken apart: runs the graph that had them, given the value of each placeholder.
    run_as_exported: Callable[[dict[Node, Any]], Any] | None = None

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @property
    def weights(self) -> dict[Node, str]:
        """The placeholder and name of every parameter, buffer and tensor constant."""
        return {node: str(self.inputs[node].target) for node in placeholders(self.graph) if self.is_weight(node)}

    @property
    def user_inputs(self) -> list[Node]:
        return [node for node in placeholders(self.graph) if self.inputs[node].kind is InputKind.USER_INPUT]

    def is_weight(self, node: Node) -> bool:
        return node in self.inputs and self.inputs[node].kind in WEIGHT_KINDS

    def is_in_state_dict(self, node: Node) -> bool:
        return node in self.inputs and (
            self.inputs[node].kind is InputKind.PARAMETER or bool(self.inputs[node].persistent)
        )

    def other_values(self) -> dict[Node, Any]:
        """For one run: the value of each placeholder that is neither a weight nor an input."""
        tokens = {node: torch.empty(0) for node, spec in self.inputs.items() if spec.kind is InputKind.TOKEN}
        return tokens | {node: pickled.open() for node, pickled in self.objects.items()}

    def device_of(self, node: Node) -> str:
        return device_override(node) or self.device

    def written_back(self) -> dict[Node, Node]:
        """A functional graph returns new values for state and inputs: each placeholder with its new value."""
        weights = {name: node for node, name in self.weights.items()}
        inputs = {node.name: node for node in self.user_inputs}
        return {
            (inputs if spec.kind is OutputKind.USER_INPUT_MUTATION else weights)[str(spec.target)]: value
            for spec, value in zip(self.outputs, results(self.graph), strict=True)
            if spec.kind.name.endswith("_MUTATION")
        }

    def user_outputs(self) -> list[Any]:
        """Where a new value is also returned, torch hands the caller the state or input that it was written to."""
        targets = {value: target for target, value in self.written_back().items()}
        pairs = zip(self.outputs, results(self.graph), strict=True)
        return [targets.get(value, value) for spec, value in pairs if spec.kind is OutputKind.USER_OUTPUT]

    def signature(self) -> ExportGraphSignature:
        def named(spec: Any, value: Any) -> Any:
            if isinstance(spec.arg, ConstantArgument):
                return spec
            if not isinstance(value, Node):
                return replace(spec, arg=ConstantArgument("", value))
            return replace(spec, arg=replace(spec.arg, name=value.name))

        return ExportGraphSignature(
            [named(self.inputs[node], node) for node in placeholders(self.graph)],
            [named(spec, value) for spec, value in zip(self.outputs, results(self.graph), strict=True)],
        )

    def add_buffer(self, name: str, value: torch.Tensor, before: Node) -> Node:
        node = add_placeholder("b_" + re.sub(r"\W", "_", name, flags=re.ASCII).lower(), value, before=before)
        self.inputs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        return node

    def add_tensor(self, name: str, tensor: torch.Tensor) -> Node:
        """A new buffer with its value. Its name is made unique."""
        taken = {path.partition(".")[0] for path in self.weights.values()}
        while name in taken:
            name += "_"
        node = self.add_buffer(name, self.fakes.tensor(tensor, tensor.shape, tensor.stride()), self.after_buffers())
        self.tensors[node] = tensor
        return node

    def after_buffers(self) -> Node:
        """The node before which a new buffer belongs."""
        leading = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)
        nodes: Iterable[Node] = self.graph.nodes
        return next(node for node in nodes if node not in self.inputs or self.inputs[node].kind not in leading)

    def remove_weight(self, node: Node) -> None:
        self.graph.erase_node(node)
        del self.inputs[node]
        self.tensors.pop(node, None)

    def require_files_unchanged(self) -> None:
        """Call this after the last read of a weight: it raises if a mapped file was overwritten in the meantime."""
        for stamp in self.mapped_files:
            stamp.require_not_overwritten()

    def unmapped(self) -> Program:
        """The same graph with its weights in memory, where nothing that happens to a file can reach them."""
        tensors, stored_example = clone_together(self.tensors), self.interface.stored_example
        if stored_example is not None:
            stored_example = memoryview(bytes(stored_example))
        members = {name: memoryview(bytes(content)) for name, content in self.other_members.items()}
        self.require_files_unchanged()
        interface = replace(self.interface, stored_example=stored_example)
        return replace(self, tensors=tensors, interface=interface, other_members=members, mapped_files=())

    def copy(self) -> Program:
        """A program that can be edited freely. Tensors are shared."""
        module, node_map = copy_module(self.module)
        return replace(
            self,
            module=module,
            encoded_graph=None,
            run_as_exported=None,
            inputs={node_map[node]: spec for node, spec in self.inputs.items()},
            tensors={node_map[node]: tensor for node, tensor in self.tensors.items()},
            objects={node_map[node]: pickled for node, pickled in self.objects.items()},
        )


def keep_name(placeholder: Node, name: str) -> None:
    """Guards and mutation specs know inputs by name, and fx would rename one called `input`."""
    placeholder.name = placeholder.target = name
    placeholder.graph._graph_namespace._used_names.add(name)


def copy_module(source: GraphModule, kind: type[GraphModule] = Uncompiled) -> tuple[GraphModule, dict[Node, Node]]:
    """Copy a graph, giving each use of a subgraph its own copy. Also returns the copy of each node."""
    graph = Graph()
    node_map: dict[Node, Node] = {}
    attributes: dict[str, Any] = {}
    for node in source.graph.nodes:
        copied = node_map[node] = graph.node_copy(node, node_map.__getitem__)
        copied.meta = {key: node.meta[key] for key in _COPIED_META if key in node.meta}
        copied.type = None
        if node.op == "placeholder":
            keep_name(copied, node.name)
        elif node.op == "get_attr":
            inner = subgraph(node)
            copied.target = copied.name
            attributes[copied.name] = copy_module(inner, kind)[0] if isinstance(inner, GraphModule) else inner
    module = kind(attributes, graph)
    module.meta = copy.copy(source.meta)
    return module, node_map
