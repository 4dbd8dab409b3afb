"""Graphs to and from JSON, through torch's private serializer. A new torch release most often changes this file."""

import importlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._export.serde import schema
from torch._export.serde import serialize as torch_serde
from torch._ops import OperatorBase
from torch.export.graph_signature import TensorArgument
from torch.fx import Graph, GraphModule
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from frostfold.common.errors import UnusableInput, first_line
from frostfold.files import devices
from frostfold.files.layout import all_graphs
from frostfold.files.screening import Suspicious
from frostfold.graph import marks
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import device_override, placeholders, results, subgraph
from frostfold.graph.program import Interface, Program, Uncompiled, copy_module
from frostfold.serialization.schema import parser, to_json

# Torch's own ops that exist only once their module is imported.
_TORCH_LIBRARIES = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}
# The deserializer would take these for functions that it cannot evaluate.
_SYMPY_FUNCTIONS = {
    name: kind for name, kind in vars(functions).items() if name.startswith(("OpaqueUnaryFn_", "BitwiseFn_"))
}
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
    decoded, module = _deserialize(stored, ranges)

    root, *modules = stored["module_call_graph"]
    interface = Interface(
        parser(str)(root["signature"]["in_spec"]),
        parser(str)(root["signature"]["out_spec"]),
        parser(list[str] | None)(root["signature"].get("forward_arg_names")),
        {decoded.names_to_symbols[name]: limits for name, limits in ranges.items() if name in decoded.names_to_symbols},
        parser(list[str])(document.get("guards_code", [])),
        namedtuple_fields=decoded.graph_module.meta.get("treespec_namedtuple_fields", {}),
        module_names=tuple(parser(str)(entry["fqn"]) for entry in modules),
    )
    _adopt(module)
    inputs = dict(zip(placeholders(module.graph), decoded.signature.input_specs, strict=True))
    dialects = parser(list[str])(document.get("verifiers") or ["ATEN"])
    for node in (node for node in inputs if node.name in away):
        marks.DEVICE_OVERRIDE.set(node, away[node.name])
    outputs = decoded.signature.output_specs
    names_agree = all(
        spec.arg.name == node.name for node, spec in inputs.items() if isinstance(spec.arg, TensorArgument)
    )
    if not names_agree or len(outputs) != len(results(module.graph)):
        raise ValueError("its signature does not fit its graph")
    for device in (home, *away.values()):
        torch.device(device)
    return Program(module, inputs, outputs, {}, interface, Fakes(module.graph), dialects, device=home)


def _deserialize(stored: Any, ranges: dict[str, Any]) -> tuple[Any, GraphModule]:
    """Torch's result, and the graph. Most adjustments spare the deserializer repeated or needless work."""
    reader: Any = torch_serde.GraphModuleDeserializer()
    # Layers repeat, and so do their shapes and stack traces.
    parse_meta = _remembering(parser(schema.TensorMeta), repr)
    reader.deserialize_tensor_meta = _remembering(reader.deserialize_tensor_meta, id)
    reader.deserialize_metadata = _remembering(
        partial(_metadata, reader.deserialize_metadata), lambda texts: tuple(texts.items())
    )
    parsed = parser(schema.GraphModule)(
        stored | {"module_call_graph": [], "graph": stored["graph"] | {"tensor_values": {}}}
    )
    parsed.graph.tensor_values = {name: parse_meta(meta) for name, meta in stored["graph"]["tensor_values"].items()}

    decode_graph, found = reader.deserialize_graph, []

    def decode_without_compiling(graph: Any) -> Any:
        reader.sympy_functions |= _SYMPY_FUNCTIONS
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


def _adopt(module: GraphModule) -> None:
    """Make a decoded graph one of ours, as `copy_module` would, without the cost of copying it."""
    for node in module.graph.nodes:
        if node.op == "placeholder":
            # Guards and mutation specs know inputs by name, and fx would rename one called `input`.
            node.target = node.name
            module.graph._graph_namespace._used_names.add(node.name)
        elif node.op == "get_attr":
            setattr(module, node.name, copy_module(subgraph(node))[0])
            node.target = node.name


def encode_graph(program: Program) -> Any:
    writer: Any = torch_serde.GraphModuleSerializer(program.signature(), [])
    try:
        encoded = to_json(writer.serialize(program.module))
    except torch_serde.SerializeError as error:
        raise UnusableInput(f"Torch cannot save this program: {first_line(error)}") from error
    if program.device != "cpu":
        away = {node.name: device for node in program.inputs if (device := device_override(node))}
        devices.move_home(encoded["graph"], program.device, away)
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
    return unbounded if limit is None else parser(int)(limit)


def _remembering(function: Callable[[Any], Any], key_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[Any, Any] = {}

    def remembered(argument: Any) -> Any:
        key = key_of(argument)
        if key not in known:
            known[key] = function(argument)
        return known[key]

    return remembered


def _require_ops(graph: Any) -> None:
    targets: set[str] = set()
    for node in (node for scope in all_graphs(graph) for node in scope["nodes"]):
        operators = (given["arg"]["as_operator"] for given in node["inputs"] if "as_operator" in given["arg"])
        targets.update((node["target"], *operators))
    for target in sorted(target for target in targets if target.startswith("torch.ops.")):
        namespace, name, *overload = target.split(".")[2:]
        if namespace in _TORCH_LIBRARIES:
            importlib.import_module(_TORCH_LIBRARIES[namespace])
        op: Any = torch.ops
        for part in (namespace, name, *overload):
            op = getattr(op, part, None)
        if isinstance(op, OperatorBase):
            continue
        if op is not None:
            raise Suspicious(f"the op {target!r}")
        if namespace in ("aten", "higher_order", "mkldnn"):
            raise UnusableInput(f"The program uses {target}, which torch {torch.__version__} lacks. Upgrade torch.")
        raise UnusableInput(
            f"The program uses the custom op {namespace}::{name}. Pass --import with the module that registers it."
        )


def _metadata(decode: Callable[[dict[str, str]], dict[str, Any]], texts: dict[str, str]) -> dict[str, Any]:
    """Torch's record of which pass made a node is slow to parse, and the rewrites would outdate it."""
    decoded = decode({key: text for key, text in texts.items() if key not in ("from_node", "source_fn_stack")})
    if sources := texts.get("source_fn_stack"):  # torch would follow these names through any of its attributes
        decoded["source_fn_stack"] = [source.partition(",")[::2] for source in sources.split(";")]
    if not isinstance(decoded.get("custom", {}), dict):
        raise TypeError("a node's custom metadata is not a table")
    return decoded
