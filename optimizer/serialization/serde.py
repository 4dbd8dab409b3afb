"""Writes a program's JSON, through torch's private serializer. A new torch release most often changes this file."""

import enum
import math
import types
from typing import Any

import torch
from torch._export.serde import schema
from torch._export.serde import serialize as torch_serde
from torch._export.serde.union import _Union

from frostfold.common.errors import UnusableInput, first_line
from frostfold.files import devices
from frostfold.graph.nodes import device_override
from frostfold.graph.program import Program
from frostfold.serialization.placement import spell_out_devices


def encode_graph(program: Program) -> Any:
    """The graph and its signature, on the program's own device."""
    if program.device != "cpu":
        spell_out_devices(program.graph)
    writer: Any = torch_serde.GraphModuleSerializer(program.signature(), [])
    try:
        encoded = _to_json(writer.serialize(program.module))
    except torch_serde.SerializeError as error:
        raise UnusableInput(f"Torch cannot save this program: {first_line(error)}") from error
    if program.device != "cpu":
        elsewhere = {node.name: device for node in program.inputs if (device := device_override(node))}
        devices.move_from_cpu(encoded["graph"], program.device, elsewhere)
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
            "treespec_namedtuple_fields": fields | _to_json(writer.treespec_namedtuple_fields),
        },
        "opset_version": {"aten": torch._C._get_max_operator_version()},
        "range_constraints": encode_ranges(program),
        "schema_version": dict(zip(("major", "minor"), schema.SCHEMA_VERSION, strict=True)),
        "verifiers": program.dialects,
        "torch_version": str(torch.__version__),
        "guards_code": interface.guards,
    }


def encode_ranges(program: Program) -> Any:
    return _to_json(torch_serde.serialize_range_constraints(program.interface.ranges))


def encode_tensor(tensor: torch.Tensor, device: str) -> Any:
    return _to_json(torch_serde.serialize_tensor_meta(tensor)) | {"device": devices.encoded(device)}


def _to_json(item: Any) -> Any:
    """Torch's schema objects as plain values. Its own conversion is slow."""
    kind = type(item)
    if kind in (str, int, bool, types.NoneType):
        return item
    if issubclass(kind, _Union):
        fields = object.__getattribute__(item, "__dict__")  # a union checks every other way of reading it
        name = str(fields["_type"])
        return {name: _to_json(fields[name])}
    if issubclass(kind, (list, tuple)):
        return list(map(_to_json, item))
    if issubclass(kind, enum.Enum):
        return item.value
    if issubclass(kind, float):
        return item if math.isfinite(item) else {"inf": "Infinity", "-inf": "-Infinity"}.get(repr(item), "NaN")
    if issubclass(kind, (str, int)):
        return item
    return {name: _to_json(value) for name, value in (item if issubclass(kind, dict) else vars(item)).items()}
