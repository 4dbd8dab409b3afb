"""The plain values in a graph's JSON. Each is checked for its type, since only text has been screened."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from frostfold.files import layout
from frostfold.files.layout import checked, text
from frostfold.serialization.operators import operator_named

_LAYOUTS = {
    1: torch.sparse_coo,
    2: torch.sparse_csr,
    3: torch.sparse_csc,
    4: torch.sparse_bsr,
    5: torch.sparse_bsc,
    6: torch._mkldnn,  # type: ignore[attr-defined]
    7: torch.strided,
}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
# A module's path can hold commas within brackets, as `layers.slice(None, 2, None)` does.
_FIELD = r"((?:[^,(\[]|\([^)]*\)|\[[^\]]*\])*)"
_MODULE_ENTRY = re.compile(rf"{_FIELD},{_FIELD},(.*)")


def integer(value: Any) -> int:
    return checked(value, int)


def dtype(code: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, layout.dtype_of(code)[0])
    return found


def device(stored: Any) -> torch.device:
    kind, index = text(stored["type"]), stored.get("index")
    return torch.device(kind) if index is None else torch.device(kind, integer(index))


def list_of(decode: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    return lambda items: [decode(item) for item in checked(items, list)]


#: How to read each kind of argument that does not name a node. `float` also reads "Infinity" and "NaN".
DECODERS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_bool": lambda value: checked(value, bool),
    "as_bools": list_of(lambda value: checked(value, bool)),
    "as_int": integer,
    "as_ints": list_of(integer),
    "as_int_lists": list_of(lambda items: tuple(list_of(integer)(items))),
    "as_float": float,
    "as_floats": list_of(float),
    "as_float_lists": list_of(list_of(float)),
    "as_complex": lambda value: complex(float(value["real"]), float(value["imag"])),
    "as_string": text,
    "as_strings": list_of(text),
    "as_scalar_type": dtype,
    "as_layout": _LAYOUTS.__getitem__,
    "as_memory_format": _MEMORY_FORMATS.__getitem__,
    "as_device": device,
    "as_operator": lambda target: operator_named(text(target)),
}


def variant(union: Any) -> tuple[str, Any]:
    """The schema stores one of several kinds as an object with one key: the kind, and its content."""
    ((kind, content),) = union.items()
    return kind, content


def literal(union: Any) -> Any:
    kind, content = variant(union)
    if kind not in DECODERS:
        raise layout.TooNew(f"has a kind of value ({kind[:40]!r})")
    return DECODERS[kind](content)


def blank_tensor(meta: Any) -> torch.Tensor:
    """A tensor without data, that has the dtype, shape, strides and offset described."""
    sizes, strides = ([extent["as_int"] for extent in meta[key]] for key in ("sizes", "strides"))
    blank = torch.empty(0, dtype=dtype(meta["dtype"]), device="meta")
    return blank.set_(blank.untyped_storage(), meta["storage_offset"]["as_int"], sizes, strides)


def node_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Where a node came from. Torch's record of which of its passes made it is left out: rewrites would outdate it."""
    texts = {key: text(value) for key, value in stored.items() if value}
    entries = (_MODULE_ENTRY.fullmatch(entry) for entry in texts.get("nn_module_stack", "").split(";"))
    meta: dict[str, Any] = {"nn_module_stack": {entry[1]: (entry[2], entry[3]) for entry in entries if entry}}
    if "stack_trace" in texts:
        meta["stack_trace"] = texts["stack_trace"]
    if "torch_fn" in texts:
        meta["torch_fn"] = tuple(texts["torch_fn"].split(";"))
    if "source_fn_stack" in texts:
        # The functions stay names. Torch would follow each through any of its attributes.
        sources = (source.partition(",") for source in texts["source_fn_stack"].split(";"))
        meta["source_fn_stack"] = [(name, function) for name, _, function in sources]
    if "custom" in texts:
        meta["custom"] = checked(json.loads(texts["custom"]), dict)
    return meta
