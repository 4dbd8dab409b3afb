"""The caches of transformers, whose exporter describes each object's state in JSON and registers its class."""

import sys
from typing import Any

import torch
from torch.utils import _pytree as pytree

_CONTAINERS = {
    *(f"builtins:{name}" for name in ("tuple", "list", "set", "frozenset", "dict", "int")),
    *("collections:OrderedDict", "collections:defaultdict"),
}


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def can_rebuild(described: Any) -> bool:
    """Transformers would import and call whatever a description names, so it may name only what a cache is made of."""
    if isinstance(described, list):
        return all(map(can_rebuild, described))
    if not isinstance(described, dict):
        return True
    tag, name = described.get("_t"), str(described.get("p"))
    if tag in ("seq", "map") and name not in _CONTAINERS:
        return False
    if tag in ("obj", "type") and name not in _CONTAINERS and _imported_class(name) is None:
        return False
    if tag in ("dtype", "layout") and not isinstance(vars(torch).get(described["n"]), (torch.dtype, torch.layout)):
        return False
    return all(map(can_rebuild, described.values()))


def register(name: str) -> bool:
    """Whether the class of this name is a pytree node now. Nothing imports transformers for the sake of a file."""
    if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE and (cls := _imported_class(name)):
        try:
            from transformers.exporters.exporter_dynamo import is_cache_class, register_pytree_node
        except ImportError:  # a release from before its exporter
            return False
        if is_cache_class(cls):
            register_pytree_node(cls)
    return name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def _imported_class(name: str) -> type | None:
    module, _, attribute = name.partition(":")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    is_own = isinstance(found, type) and module.startswith("transformers.") and name_of(found) == name
    return found if is_own else None
