"""Summarises a program from its JSON, which is quick and needs none of its ops to be registered."""

import ast
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from frostfold.archive import layout
from frostfold.archive.container import open_archive
from frostfold.options import StrPath
from frostfold.report.records import Summary, Value

# The name and width of each of the schema's scalar types.
_DTYPES = {
    1: ("uint8", 1),
    2: ("int8", 1),
    3: ("int16", 2),
    4: ("int32", 4),
    5: ("int64", 8),
    6: ("float16", 2),
    7: ("float32", 4),
    8: ("float64", 8),
    9: ("complex32", 4),
    10: ("complex64", 8),
    11: ("complex128", 16),
    12: ("bool", 1),
    13: ("bfloat16", 2),
    28: ("uint16", 2),
    29: ("float8_e4m3fn", 1),
    30: ("float8_e5m2", 1),
    31: ("float8_e4m3fnuz", 1),
    32: ("float8_e5m2fnuz", 1),
    33: ("float8_e8m0fnu", 1),
    34: ("uint32", 4),
    35: ("uint64", 8),
}
_WEIGHT_NAMES = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_INFIX = {"Add": " + ", "Mul": "*", "Pow": "**", "FloorDiv": "//"}


def summarize_file(path: StrPath) -> Summary:
    with open_archive(Path(path)) as archive:
        document = archive.document
        places = {
            name: (shelf, payload["path_name"], str(payload["tensor_meta"]))
            for shelf in layout.SHELVES
            for name, payload in archive.payloads(shelf).items()
        }
        return summarize(document["graph_module"], document["range_constraints"], places)


def summarize(module: Any, ranges: Any, places: Mapping[str, Hashable]) -> Summary:
    """Weights that have the same entry in `places` are tied, and count once."""
    graph, signature = module["graph"], module["signature"]
    sizes = {
        places.get(spec[kind][key], spec[kind][key]): _bytes(graph["tensor_values"][spec[kind]["arg"]["name"]])
        for spec in signature["input_specs"]
        for kind, key in _WEIGHT_NAMES.items()
        if kind in spec
    }
    kinds = Counter(map(op_kind, _targets(graph)))
    return Summary(
        inputs=[
            _input(graph, spec) for spec in signature["input_specs"] if spec.keys() & {"user_input", "constant_input"}
        ],
        outputs=[
            _value(graph, spec["user_output"]["arg"]) for spec in signature["output_specs"] if "user_output" in spec
        ],
        ranges={name: [limits["min_val"], limits["max_val"]] for name, limits in ranges.items()},
        ops=kinds.total(),
        ops_by_kind=dict(kinds.most_common()),
        weights=len(sizes),
        weight_bytes=sum(sizes.values()),
    )


def op_kind(target: str) -> str:
    """`conv2d` for `torch.ops.aten.conv2d.default`; other namespaces keep their name."""
    if not target.startswith("torch.ops."):
        return target.removeprefix("_")
    namespace, name = target.split(".")[2:4]
    return name if namespace in ("aten", "higher_order") else f"{namespace}.{name}"


def _targets(graph: Any) -> Iterator[str]:
    for node in graph["nodes"]:
        yield node["target"]
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                yield from _targets(argument["arg"]["as_graph"]["graph"])


def _bytes(meta: Any) -> int:
    extents = zip(meta["sizes"], meta["strides"], strict=True)
    count: int = math.prod(size["as_int"] if stride["as_int"] else min(size["as_int"], 1) for size, stride in extents)
    return count * _DTYPES[meta["dtype"]][1]


def _input(graph: Any, spec: Any) -> Value:
    if "user_input" in spec:
        return _value(graph, spec["user_input"]["arg"])
    return Value(spec["constant_input"]["name"], _value(graph, spec["constant_input"]["value"]).dtype, None)


def _value(graph: Any, argument: Any) -> Value:
    ((kind, content),) = argument.items()
    if kind == "as_tensor":
        meta = graph["tensor_values"][content["name"]]
        return Value(content["name"], _DTYPES[meta["dtype"]][0], list(map(_size, meta["sizes"])))
    if kind.startswith("as_sym_"):
        return Value(content.get("as_name", ""), kind.removeprefix("as_sym_"), None)
    return Value("", "None" if kind == "as_none" else repr(content), None)


def _size(size: Any) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    return _readable(ast.parse(size["as_expr"]["expr_str"], mode="eval").body, nested=False)


def _readable(expression: ast.expr, *, nested: bool = True) -> str:
    """Sizes are stored as sympy constructor calls."""
    if isinstance(expression, ast.Constant):
        return str(expression.value)
    if not isinstance(expression, ast.Call):
        return ast.unparse(expression)
    name, parts = ast.unparse(expression.func), list(map(_readable, expression.args))
    if name in ("Symbol", "Integer"):
        return parts[0]
    if name not in _INFIX:
        return f"{name}({', '.join(parts)})"
    text = _INFIX[name].join(parts).replace("+ -", "- ")
    return f"({text})" if nested else text
