"""The nesting of a program's inputs and outputs, even where the classes involved are not installed."""

import json
from contextlib import suppress
from typing import Any

from torch.utils import _pytree as pytree

#: A structure from a file stays JSON, so that it is written back untouched.
Structure = pytree.TreeSpec | str


class Record(dict[str, Any]):
    """Stands in for an output class that has not been imported. Fields read by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, position: int | str) -> Any:
        if isinstance(position, str):
            raise KeyError(position)
        return tuple(self.values())[position]


_FACTORIES = ("bool", "dict", "float", "int", "list", "set", "str", "tuple")
_RECORD = "frostfold.Record"
pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, names: Record(zip(names, values, strict=True)),
    serialized_type_name=_RECORD,
    flatten_with_keys_fn=lambda record: ([(pytree.MappingKey(k), v) for k, v in record.items()], list(record)),
)


NO_ARGUMENTS = pytree.tree_structure(((), {}))


def flat_tuple(count: int) -> pytree.TreeSpec:
    return pytree.tree_structure((0,) * count)


def with_leading_values(arguments: Structure, count: int) -> Structure:
    """The structure of (args, kwargs), with `count` more single values at the start of args."""
    protocol, tree = json.loads(arguments if isinstance(arguments, str) else pytree.treespec_dumps(arguments))
    tree["children_spec"][0]["children_spec"][:0] = [{"type": None, "context": None, "children_spec": []}] * count
    return json.dumps([protocol, tree])


def decode(structure: Structure, *, builtin_only: bool = False) -> pytree.TreeSpec:
    """Unknown classes become a `Record` or a tuple; with `builtin_only`, a dict or a tuple."""
    if not isinstance(structure, str):
        return structure
    protocol, tree = json.loads(structure)
    return pytree.treespec_loads(json.dumps([protocol, _replace_unknown(tree, builtin_only)]))


def _replace_unknown(tree: dict[str, Any], builtin_only: bool) -> dict[str, Any]:
    children = [_replace_unknown(child, builtin_only) for child in tree["children_spec"]]
    kind, context = tree["type"], tree["context"]
    if kind is not None and not _opens_without_import(kind, context):
        names = _field_names(context, len(children))
        mapping = "builtins.dict" if builtin_only else _RECORD
        kind = "builtins.tuple" if names is None else mapping
        context = json.dumps(names)
    return {"type": kind, "context": context, "children_spec": children}


def _opens_without_import(kind: str, context: Any) -> bool:
    """Torch would import the module that a file names for an enum key, or for a defaultdict's factory."""
    registered = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    if kind == "collections.namedtuple":
        return context in registered
    if kind == "collections.defaultdict":
        return context["default_factory_module"] == "builtins" and context["default_factory_name"] in _FACTORIES
    if kind not in registered or not isinstance(context, str):
        return kind in registered
    keys: set[str] = set()
    with suppress(ValueError):  # a class may have a format of its own
        json.loads(context, object_hook=keys.update)
    return "__enum__" not in keys


def _field_names(context: Any, count: int) -> list[str] | None:
    """A Hugging Face output lists its fields; a dataclass lists those that are set, then those that are None."""
    if not isinstance(context, str) or not context.startswith("["):
        return None
    names = json.loads(context)
    if names and isinstance(names[0], list):
        names = names[0]
    return names if len(names) == count and all(isinstance(name, str) for name in names) else None
