"""Builds a `Program` from its JSON.

Torch's own deserializer is several times slower, checks no types, and imports dynamo and sympy, which takes longer
than importing torch. For a program without dynamic sizes, this imports neither.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.export.graph_signature import TensorArgument
from torch.fx import Graph, GraphModule, Node

from frostfold.files import devices, layout
from frostfold.files.layout import checked, text
from frostfold.graph import marks
from frostfold.graph.fake_mode import DeferredFakeMode, fake_tensor
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import fake, placeholders, results
from frostfold.graph.program import Interface, Program, Uncompiled, keep_name
from frostfold.serialization import literals, signatures
from frostfold.serialization.literals import list_of, literal, variant
from frostfold.serialization.operators import Argument, call_arguments, operator_named

if TYPE_CHECKING:
    from frostfold.serialization.symbols import Symbols

#: Each kind of symbolic scalar: its type, and the graph's table of such values.
_SCALARS = {
    "as_sym_int": (int, "sym_int_values"),
    "as_sym_float": (float, "sym_float_values"),
    "as_sym_bool": (bool, "sym_bool_values"),
}
#: Each kind of list that can name nodes, and the kind of its items.
_LISTS = {
    "as_tensors": "as_tensor",
    "as_nested_tensors": "as_tensors",
    "as_optional_tensors": "as_optional_tensor",
    "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float",
    "as_sym_bools": "as_sym_bool",
}
_texts = list_of(text)


def decode(document: Any) -> Program:
    """The program in a screened document, as yet without weights or sample inputs. Both are moved to the CPU."""
    stored = document["graph_module"]
    device, elsewhere = devices.move_to_cpu(stored["graph"])
    for name in (device, *elsewhere.values()):
        torch.device(name)  # raises for a name that is none
    input_specs = list_of(signatures.input_spec)(stored["signature"]["input_specs"])
    outputs = list_of(signatures.output_spec)(stored["signature"]["output_specs"])
    values = _Values(document["range_constraints"])
    module = _GraphDecoder(stored["graph"], values).decode([spec.arg.name for spec in input_specs])

    inputs = dict(zip(placeholders(module.graph), input_specs, strict=True))
    misnamed = (
        node for node, spec in inputs.items() if isinstance(spec.arg, TensorArgument) and spec.arg.name != node.name
    )
    if any(misnamed) or len(outputs) != len(results(module.graph)):
        raise ValueError("its signature does not fit its graph")
    for node in inputs:
        if node.name in elsewhere:
            marks.DEVICE_OVERRIDE.set(node, elsewhere[node.name])
    interface = _interface(document, values.symbols.ranges() if values.symbols else {})
    module.meta["treespec_namedtuple_fields"] = interface.namedtuple_fields
    if custom := stored.get("metadata", {}).get("custom"):
        module.meta["custom"] = json.loads(custom)
    dialects = _texts(document.get("verifiers") or ["ATEN"])
    return Program(module, inputs, outputs, {}, interface, Fakes(module.graph), dialects, device=device)


def _interface(document: Any, ranges: dict[Any, Any]) -> Interface:
    stored, call = document["graph_module"], layout.call_signature(document)
    names, namedtuples = call.get("forward_arg_names"), stored.get("treespec_namedtuple_fields", {})
    return Interface(
        text(call["in_spec"]),
        text(call["out_spec"]),
        None if names is None else _texts(names),
        ranges,
        _texts(document.get("guards_code", [])),
        namedtuple_fields={name: _texts(entry["field_names"]) for name, entry in namedtuples.items()},
        module_names=tuple(text(entry["fqn"]) for entry in stored["module_call_graph"][1:]),
    )


class _Values:
    """Decodes what the graphs of one program share. Layers repeat, so equal values are decoded once."""

    def __init__(self, ranges: Any) -> None:
        self._ranges = ranges
        self._mode = DeferredFakeMode()
        self._tensors: dict[str, torch.Tensor] = {}
        self._metadata: dict[tuple[tuple[str, str], ...], dict[str, Any]] = {}
        self._operators: dict[str, Any] = {}
        #: None until a symbolic size is met.
        self.symbols: Symbols | None = None

    def tensor(self, meta: Any) -> torch.Tensor:
        key = repr(meta)
        if key not in self._tensors:
            sizes, strides = ([self.scalar(size, int) for size in meta[part]] for part in ("sizes", "strides"))
            dtype, device = literals.dtype(meta["dtype"]), literals.device(meta["device"])
            requires_grad = checked(meta["requires_grad"], bool)
            self._tensors[key] = fake_tensor(self._mode, sizes, strides, dtype, device, requires_grad=requires_grad)
        return self._tensors[key]

    def scalar(self, stored: Any, kind: type) -> Any:
        if "as_expr" not in stored:
            return checked(literal(stored), kind)
        if self.symbols is None:
            from frostfold.serialization.symbols import Symbols

            self.symbols = Symbols(self._mode.shape_env, self._ranges)
        return self.symbols.scalar(stored["as_expr"], kind)

    def metadata(self, stored: Any) -> dict[str, Any]:
        key = tuple(item for item in stored.items() if item[0] != "from_node")
        if key not in self._metadata:
            self._metadata[key] = literals.node_metadata(stored)
        return self._metadata[key]

    def operator(self, target: str, meta: dict[str, Any]) -> Any:
        if target not in self._operators:
            self._operators[target] = operator_named(target, meta.get("stack_trace") or "")
        return self._operators[target]


class _GraphDecoder:
    """Decodes one graph, or one subgraph. The JSON names values, and has no nodes for the items of a result."""

    def __init__(self, stored: Any, values: _Values) -> None:
        self._stored, self._values = stored, values
        self._graph = Graph()
        self._nodes: dict[str, Node] = {}
        self._subgraphs: dict[str, GraphModule] = {}
        self._unbound_symbols: set[Any] = set()

    def decode(self, input_names: Sequence[str] = ()) -> GraphModule:
        """An input that the export fixed at a constant has a name only in `input_names`."""
        for position, stored in enumerate(checked(self._stored["inputs"], list)):
            self._add_input(stored, (input_names[position] if input_names else "") or f"arg{position}")
        for stored in checked(self._stored["nodes"], list):
            self._add_call(stored)
        returned = tuple(list_of(self._argument)(self._stored["outputs"]))
        if self._stored.get("is_single_tensor_return"):
            (single,) = returned
            self._graph.output(single).meta["val"] = fake(single)
        else:
            values = tuple(fake(item) if isinstance(item, Node) else item for item in returned)
            self._graph.output(returned).meta["val"] = values
        if self._values.symbols:
            self._values.symbols.bind(self._graph, self._unbound_symbols)
        return Uncompiled(self._subgraphs, self._graph)

    def _add_input(self, stored: Any, constant_name: str) -> None:
        name = _value_name(stored)
        node = self._graph.placeholder(name or constant_name)
        keep_name(node, name or constant_name)
        if name:
            self._define(node, stored)
        else:
            node.meta["val"] = literal(stored)

    def _add_call(self, stored: Any) -> None:
        meta = self._values.metadata(stored["metadata"])
        op = self._values.operator(text(stored["target"]), meta)
        given = [
            Argument(text(item["name"]), self._argument(item["arg"], meta), item.get("kind"))
            for item in checked(stored["inputs"], list)
        ]
        outputs = checked(stored["outputs"], list)
        # Only a higher-order op can return a tuple of one, and it says whether it does.
        is_one = len(outputs) == 1 and (
            stored.get("is_hop_single_tensor_return") is not False or "as_none" in outputs[0]
        )
        name = (_value_name(outputs[0]) if is_one else None) or text(stored.get("name") or "")
        node = self._graph.create_node("call_function", op, *call_arguments(op, given), name or None)
        node.meta.update(meta)
        if is_one:
            self._set_result(node, outputs[0], meta, tuple)
        elif outputs:
            node.meta["val"] = tuple(self._add_items(node, outputs, meta))
        if self._values.symbols:
            self._values.symbols.learn_from(node)

    def _set_result(self, node: Node, stored: Any, meta: dict[str, Any], sequence: type) -> None:
        kind, content = variant(stored)
        if kind in _LISTS:
            items = [{_LISTS[kind]: item} for item in checked(content, list)]
            node.meta["val"] = sequence(self._add_items(node, items, meta))
        elif kind == "as_none":
            node.meta["val"] = None
        else:
            self._define(node, stored)

    def _add_items(self, node: Node, items: list[Any], meta: dict[str, Any]) -> list[Any]:
        """Adds a `getitem` for each of a node's results, and returns their values."""
        values = []
        for position, stored in enumerate(items):
            item = self._graph.create_node("call_function", operator.getitem, (node, position), {}, _value_name(stored))
            item.meta.update(meta)
            self._set_result(item, stored, meta, list)
            values.append(fake(item))
        return values

    def _define(self, node: Node, stored: Any) -> None:
        """Makes `node` the value that `stored` names."""
        kind, name = variant(stored)[0], _value_name(stored)
        if not name or name in self._nodes:
            raise ValueError(f"'{node.name}' has no name of its own")
        self._nodes[name] = node
        if kind == "as_tensor":
            node.meta["val"] = self._values.tensor(self._stored["tensor_values"][name])
        elif kind == "as_custom_obj":
            node.meta["val"] = signatures.custom_object(self._stored["custom_obj_values"][name])
        else:
            scalar_type, table = _SCALARS[kind]
            node.meta["val"] = self._values.scalar(self._stored[table][name], scalar_type)
        if symbols := self._values.symbols:
            self._unbound_symbols |= symbols.take_new_unbacked()

    def _argument(self, stored: Any, meta: dict[str, Any] | None = None) -> Any:
        kind, content = variant(stored)
        if kind in literals.DECODERS:
            return literal(stored)
        if name := _value_name(stored):
            return self._nodes[name]
        if kind in _LISTS:
            return [self._argument({_LISTS[kind]: item}) for item in checked(content, list)]
        if kind in _SCALARS or kind == "as_optional_tensor":
            return self._argument(content)
        if kind == "as_string_to_argument":
            return {key: self._argument(item) for key, item in content.items()}
        return self._add_subgraph(content, meta or {}) if kind == "as_graph" else literal(stored)

    def _add_subgraph(self, stored: Any, meta: dict[str, Any]) -> Node:
        node = self._graph.create_node("get_attr", text(stored["name"]))
        if hasattr(Uncompiled, node.name):
            raise ValueError(f"a subgraph is called '{node.name}'")
        node.target = node.name  # the graph has made it unique
        node.meta.update(meta)
        self._subgraphs[node.name] = _GraphDecoder(stored["graph"], self._values).decode()
        return node


def _value_name(stored: Any) -> str | None:
    """The name of the one value that an argument or a result stands for. None for a literal, a list or a subgraph."""
    kind, content = variant(stored)
    if kind in ("as_tensor", "as_custom_obj"):
        return text(content["name"])
    return text(content["as_name"]) if kind in _SCALARS and "as_name" in content else None
