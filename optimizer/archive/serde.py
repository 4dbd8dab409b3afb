"""Graphs to and from JSON, through torch's private serializer. A new torch release most often changes this file."""

import dataclasses
import enum
import importlib
import math
import threading
import types
import typing
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch._export.serde import schema
from torch._export.serde import serialize as torch_serde
from torch._export.serde.union import _Union
from torch.fx import Graph, GraphModule
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from frostfold.archive import devices
from frostfold.errors import UnusableInput
from frostfold.fakes import Fakes
from frostfold.nodes import away_device, placeholders
from frostfold.program import Interface, Program, Uncompiled, copy_module

# Torch's own ops that exist only once their module is imported.
_TORCH_LIBRARIES = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}
# Torch's deserializer registers itself in a global.
_ONE_AT_A_TIME = threading.Lock()


def decode(document: Any, *, in_place: bool = False) -> Program:
    """The program in a screened document, as yet without weights or sample inputs.

    It is moved to the CPU, and the document with it, unless it is wanted `in_place` on its own device.
    """
    stored = document["graph_module"]
    home, away = ("cpu", {}) if in_place else devices.move_to_cpu(stored["graph"])
    _require_ops(stored["graph"])
    ranges = {
        name: ValueRanges(_bound(limits["min_val"], -int_oo), _bound(limits["max_val"], int_oo))
        for name, limits in document["range_constraints"].items()
    }
    decoded, decoded_module = _deserialize(stored, ranges)

    root, *modules = stored["module_call_graph"]
    interface = Interface(
        root["signature"]["in_spec"],
        root["signature"]["out_spec"],
        root["signature"].get("forward_arg_names"),
        {decoded.names_to_symbols[name]: limits for name, limits in ranges.items() if name in decoded.names_to_symbols},
        document.get("guards_code", []),
        namedtuple_fields=decoded.graph_module.meta.get("treespec_namedtuple_fields", {}),
        module_names=tuple(entry["fqn"] for entry in modules),
    )
    module, _ = copy_module(decoded_module)
    inputs = dict(zip(placeholders(module.graph), decoded.signature.input_specs, strict=True))
    dialects = document.get("verifiers") or ["ATEN"]
    for node in (node for node in inputs if node.name in away):
        node.meta["custom"] = {devices.AWAY: away[node.name]}
    outputs = decoded.signature.output_specs
    return Program(module, inputs, outputs, {}, interface, Fakes(module.graph), dialects, home=home)


def _deserialize(stored: Any, ranges: dict[str, Any]) -> tuple[Any, GraphModule]:
    """Torch's result, and the graph. The deserializer is adjusted only to spare it repeated or needless work."""
    reader: Any = torch_serde.GraphModuleDeserializer()
    # Layers repeat, and so do their shapes and stack traces.
    parse_meta = _remembering(_parser(schema.TensorMeta), repr)
    reader.deserialize_tensor_meta = _remembering(reader.deserialize_tensor_meta, id)
    reader.deserialize_metadata = _remembering(reader.deserialize_metadata, lambda texts: tuple(texts.items()))
    parsed = _parser(schema.GraphModule)(
        stored | {"module_call_graph": [], "graph": stored["graph"] | {"tensor_values": {}}}
    )
    parsed.graph.tensor_values = {name: parse_meta(meta) for name, meta in stored["graph"]["tensor_values"].items()}

    decode_graph, found = reader.deserialize_graph, []

    def decode_without_compiling(graph: Any) -> Any:
        result = decode_graph(graph)
        if graph is parsed.graph:
            found.append(Uncompiled(reader.module, reader.graph))
            reader.graph = Graph()
        return result

    reader.deserialize_graph = decode_without_compiling
    with _ONE_AT_A_TIME:
        decoded = reader.deserialize(parsed, {}, {}, None, ranges)
    found[0].meta = decoded.graph_module.meta
    return decoded, found[0]


def encode_graph(program: Program) -> Any:
    writer: Any = torch_serde.GraphModuleSerializer(program.signature(), [])
    encoded = to_json(writer.serialize(program.module))
    if program.home != "cpu":
        away = {node.name: device for node in program.inputs if (device := away_device(node))}
        devices.move_home(encoded["graph"], program.home, away)
    return encoded


def encode(program: Program, graph: Any) -> Any:
    """The whole document, around the result of `encode_graph`."""
    interface = program.interface
    writer: Any = torch_serde.GraphModuleSerializer(program.signature(), [])
    try:
        in_spec, out_spec = (
            spec if isinstance(spec, str) else writer.serialize_treespec(spec)
            for spec in (interface.in_spec, interface.out_spec)
        )
    except NotImplementedError as error:
        raise UnusableInput(f"The program's inputs or outputs cannot be saved: {error}") from error
    call: dict[str, Any] = {"inputs": [], "outputs": [], "in_spec": in_spec, "out_spec": out_spec}
    root = {"fqn": "", "signature": call | {"forward_arg_names": interface.argument_names}}
    fields = {name: {"field_names": names} for name, names in interface.namedtuple_fields.items()}
    return {
        "graph_module": graph
        | {
            "module_call_graph": [root, *({"fqn": name, "signature": None} for name in interface.module_names)],
            "treespec_namedtuple_fields": fields | to_json(writer.treespec_namedtuple_fields),
        },
        "opset_version": {"aten": torch._C._get_max_operator_version()},
        "range_constraints": encode_ranges(program),
        "schema_version": dict(zip(("major", "minor"), schema.SCHEMA_VERSION, strict=True)),
        "verifiers": program.dialects,
        "torch_version": str(torch.__version__),
        "guards_code": interface.guards,
    }


def encode_ranges(program: Program) -> Any:
    return to_json(torch_serde.serialize_range_constraints(program.interface.ranges))


def encode_tensor(tensor: torch.Tensor, device: str) -> Any:
    return to_json(torch_serde.serialize_tensor_meta(tensor)) | {"device": devices.encoded(device)}


def decode_tensor(meta: Any) -> torch.Tensor:
    """A tensor without data, that has the dtype, shape, strides and offset described."""
    sizes, strides = ([extent["as_int"] for extent in meta[key]] for key in ("sizes", "strides"))
    blank = torch.empty(0, dtype=torch_serde.deserialize_scalar_type(meta["dtype"]), device="meta")
    return blank.set_(blank.untyped_storage(), meta["storage_offset"]["as_int"], sizes, strides)


def _bound(limit: int | None, unbounded: Any) -> Any:
    return unbounded if limit is None else limit


def _remembering(function: Callable[[Any], Any], key_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[Any, Any] = {}

    def remembered(argument: Any) -> Any:
        key = key_of(argument)
        if key not in known:
            known[key] = function(argument)
        return known[key]

    return remembered


def _targets(graph: Any) -> Iterator[str]:
    for node in graph["nodes"]:
        # Torch's record of which pass made a node is slow to parse, and the rewrites would outdate it.
        node["metadata"].pop("from_node", None)
        yield node["target"]
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                yield from _targets(argument["arg"]["as_graph"]["graph"])
            elif "as_operator" in argument["arg"]:
                yield argument["arg"]["as_operator"]


def _require_ops(graph: Any) -> None:
    for target in sorted({target for target in _targets(graph) if target.startswith("torch.ops.")}):
        namespace, name = target.split(".")[2:4]
        if namespace in _TORCH_LIBRARIES:
            importlib.import_module(_TORCH_LIBRARIES[namespace])
        if hasattr(getattr(torch.ops, namespace), name):
            continue
        if namespace in ("aten", "higher_order", "mkldnn"):
            raise UnusableInput(f"The program uses {namespace}::{name}, which torch {torch.__version__} lacks.")
        raise UnusableInput(
            f"The program uses the custom op {namespace}::{name}. Pass --import with the module that registers it."
        )


@cache
def _parser(kind: Any) -> Callable[[Any], Any]:
    """Builds schema objects from JSON. Torch's own parser resolves type hints anew for every object."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return lambda data: None if data is None else _parser(parameters[0])(data)
    if origin is list:
        return lambda data: list(map(_parser(parameters[0]), data))
    if origin is dict:
        return lambda data: dict(zip(data, map(_parser(parameters[1]), data.values()), strict=True))
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return float if kind is float else lambda data: data
    hints = typing.get_type_hints(kind, vars(schema))
    if not issubclass(kind, _Union):
        return lambda data: kind(**{name: _parser(hints[name])(data[name]) for name in hints if name in data})

    blanks = {name: vars(kind.create(**{name: False})) for name in hints if not name.startswith("_")}  # type: ignore[no-untyped-call]

    def parse_union(data: Any) -> Any:
        ((name, value),) = data.items()
        if name not in blanks:
            raise UnusableInput(f"The program has a kind of value ({name}) that needs a newer torch.")
        union = object.__new__(kind)
        union.__dict__ = blanks[name] | {name: _parser(hints[name])(value)}
        return union

    return parse_union


def to_json(item: Any) -> Any:
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, (str, int, types.NoneType)):
        return item
    if isinstance(item, _Union):
        return {str(item.type): to_json(item.value)}
    if isinstance(item, (list, tuple)):
        return list(map(to_json, item))
    if isinstance(item, float):
        return item if math.isfinite(item) else {"inf": "Infinity", "-inf": "-Infinity"}.get(repr(item), "NaN")
    return {name: to_json(value) for name, value in (item if isinstance(item, dict) else vars(item)).items()}
