"""How much a file may ask of its reader. Each limit is far above real use, and is checked before the cost is paid."""

import json
from collections.abc import Iterable
from typing import Any

from frostfold.common.sizes import GIB, MIB
from frostfold.files.layout import Payload, byte_size, call_signature, subgraphs_of

JSON_BYTES, JSON_VALUES = 512 * MIB, 50_000_000
NODES = 500_000
NESTING = 40
TENSOR_BYTES = 64 * GIB
EXPRESSION_LENGTH, EXPRESSION_BITS = 100_000, 100_000
#: Whatever is compressed or expanded may grow to this many bytes, or by this factor if that is more.
FREE_BYTES, RATIO = 4 * GIB, 20


class Exceeded(Exception):
    """The message says what the file has too much of."""


TOO_DEEP = f"is nested over {NESTING} levels deep"


def require_json_size(size: int) -> None:
    if size > JSON_BYTES:
        raise Exceeded(f"has over {JSON_BYTES // MIB} MiB of JSON")


def require_json_content(text: bytes) -> None:
    """Counts characters in the text, since parsing it is the very cost to avoid."""
    if len(text) > JSON_VALUES and sum(map(text.count, b",[{")) > JSON_VALUES:
        raise Exceeded(f"has over {JSON_VALUES:,} values in its JSON")
    if text.count(b'"target"') > NODES:
        raise Exceeded(f"has over {NODES:,} nodes")


def require_modest_growth(declared: int, stored: int) -> None:
    if declared > max(FREE_BYTES, RATIO * stored):
        raise Exceeded(f"would unpack to over {FREE_BYTES // GIB} GiB and {RATIO} times its size")


def require_modest_weights(payloads: Iterable[Payload], stored: int) -> None:
    """An expanded weight is stored small, and written out in full to safetensors."""
    distinct = {(payload.member, str(payload.meta)): payload.meta for payload in payloads if not payload.is_pickled}
    require_modest_growth(sum(byte_size(meta, expanded=True) for meta in distinct.values()), stored)


def require_modest_program(document: Any) -> None:
    _require_modest_graph(document["graph_module"]["graph"], 0)
    call = call_signature(document)
    for structure in (call["in_spec"], call["out_spec"]):
        _require_shallow(json.loads(structure)[1], 0)
    # Torch counts up to the number in the name of a data-dependent size.
    if any(symbol.lstrip("zuf").isdigit() and len(symbol) > 10 for symbol in document["range_constraints"]):
        raise Exceeded("has a size whose name has too many digits")


def _require_modest_graph(graph: Any, depth: int) -> None:
    if depth > NESTING:
        raise Exceeded(TOO_DEEP)
    # The program's inputs are made up in full for verifying, even if the example was expanded.
    inputs = {value["as_tensor"]["name"] for value in graph["inputs"] if "as_tensor" in value} if depth == 0 else ()
    for name, meta in graph["tensor_values"].items():
        if byte_size(meta, expanded=name in inputs) > TENSOR_BYTES:
            raise Exceeded(f"declares a tensor of over {TENSOR_BYTES // GIB} GiB ('{name[:80]}')")
    for node in graph["nodes"]:
        for inner in subgraphs_of(node):
            _require_modest_graph(inner, depth + 1)


def _require_shallow(structure: Any, depth: int) -> None:
    if depth > NESTING:
        raise Exceeded(TOO_DEEP)
    for child in structure["children_spec"]:
        _require_shallow(child, depth + 1)
