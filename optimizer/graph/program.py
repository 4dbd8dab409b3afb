"""A lifted graph with its weights and its calling convention: what every step reads and edits."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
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
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import ORIGIN_KEYS, add_placeholder, device_override, placeholders, results, subgraph
from frostfold.graph.objects import PickledObject
from frostfold.graph.pytrees import Structure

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
    """How the program is called. Rewrites never change it."""

    in_spec: Structure
    out_spec: Structure
    argument_names: list[str] | None
    ranges: dict[Any, Any]
    guards: list[str]
    example: Any = None  # (args, kwargs)
    # Torch checks guards only if a file has sample inputs, so those that we cannot open are still passed on.
    stored_example: memoryview | None = None
    namedtuple_fields: dict[str, list[str]] = field(default_factory=dict)
    module_names: tuple[str, ...] = ()


@dataclass
class Program:
    module: GraphModule
    inputs: dict[Node, InputSpec]
    outputs: list[OutputSpec]
    tensors: dict[Node, torch.Tensor]  # a folded weight has none until it is evaluated
    interface: Interface
    fakes: Fakes
    dialects: list[str]
    #: Whether the weights of the state dict may be replaced later, so that no rewrite can rest on their values.
    weights_may_change: bool = False
    #: The device that the program runs on. Here, all of it is on the CPU: see `files.devices`.
    device: str = "cpu"
    name: str = "model"
    provenance: Provenance = field(default_factory=Provenance)
    fingerprint: str | None = None  # of the file that it was read from
    other_members: dict[str, memoryview] = field(default_factory=dict)
    objects: dict[Node, PickledObject] = field(default_factory=dict)
    encoded_graph: Any = None  # the JSON that it was read from; a copy has none
    #: If tensor subclasses were taken apart: runs the graph that had them on its placeholders' values. Not copied.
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
        by_name = self.weights.items()
        weights, inputs = {name: node for node, name in by_name}, {node.name: node for node in self.user_inputs}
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

    def remove_weight(self, node: Node) -> None:
        self.graph.erase_node(node)
        del self.inputs[node]
        self.tensors.pop(node, None)

    def copy(self) -> Program:
        """A program that can be edited freely. Tensors are shared."""
        module, twins = copy_module(self.module)
        return replace(
            self,
            module=module,
            encoded_graph=None,
            run_as_exported=None,
            inputs={twins[node]: spec for node, spec in self.inputs.items()},
            tensors={twins[node]: tensor for node, tensor in self.tensors.items()},
            objects={twins[node]: pickled for node, pickled in self.objects.items()},
        )


def copy_module(source: GraphModule, kind: type[GraphModule] = Uncompiled) -> tuple[GraphModule, dict[Node, Node]]:
    """Copy a graph, giving each use of a subgraph its own copy. Also returns each node's twin."""
    graph = Graph()
    twins: dict[Node, Node] = {}
    attributes: dict[str, Any] = {}
    for node in source.graph.nodes:
        twin = twins[node] = graph.node_copy(node, twins.__getitem__)
        twin.meta = {key: node.meta[key] for key in _COPIED_META if key in node.meta}
        twin.type = None
        if node.op == "placeholder":
            # Guards and mutation specs know inputs by name, and fx would rename one called `input`.
            twin.name = twin.target = node.name
            graph._graph_namespace._used_names.add(node.name)
        elif node.op == "get_attr":
            inner = subgraph(node)
            twin.target = twin.name
            attributes[twin.name] = copy_module(inner, kind)[0] if isinstance(inner, GraphModule) else inner
    module = kind(attributes, graph)
    module.meta = copy.copy(source.meta)
    return module, twins
