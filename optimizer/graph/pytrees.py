"""The nesting of a program's inputs and outputs, even where the classes involved are not installed."""

import dataclasses
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from torch.utils import _pytree as pytree

from frostfold.graph import caches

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


class Parts(tuple[Any, ...]):
    """Stands in for a class that has not been imported, and whose fields have no names, such as a cache."""

    #: The class's name and the rest of the object's state, as the file has them.
    origin: list[Any]

    @classmethod
    def of(cls, values: Iterable[Any], origin: list[Any]) -> Self:
        parts = cls(values)
        parts.origin = origin
        return parts


_FACTORIES = ("bool", "dict", "float", "int", "list", "set", "str", "tuple")
_RECORD, _PARTS = "frostfold.Record", "frostfold.Parts"
pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, names: Record(zip(names, values, strict=True)),
    serialized_type_name=_RECORD,
    flatten_with_keys_fn=lambda record: ([(pytree.MappingKey(k), v) for k, v in record.items()], list(record)),
)
pytree.register_pytree_node(Parts, lambda parts: (list(parts), parts.origin), Parts.of, serialized_type_name=_PARTS)

NO_ARGUMENTS = pytree.tree_structure(((), {}))


def flat_tuple(count: int) -> pytree.TreeSpec:
    return pytree.tree_structure((0,) * count)


def with_leading_values(arguments: Structure, count: int) -> Structure:
    """The structure of (args, kwargs), with `count` more single values at the start of args."""
    protocol, tree = json.loads(arguments if isinstance(arguments, str) else pytree.treespec_dumps(arguments))
    tree["children_spec"][0]["children_spec"][:0] = [{"type": None, "context": None, "children_spec": []}] * count
    return json.dumps([protocol, tree])


def decode(structure: Structure, *, builtin_only: bool = False) -> pytree.TreeSpec:
    """Unknown classes become a `Record` or `Parts`; with `builtin_only`, a dict or a tuple."""
    if not isinstance(structure, str):
        return structure
    protocol, tree = json.loads(structure)
    return pytree.treespec_loads(json.dumps([protocol, _replace_unknown(tree, builtin_only)]))


def _replace_unknown(tree: dict[str, Any], builtin_only: bool) -> dict[str, Any]:
    children = [_replace_unknown(child, builtin_only) for child in tree["children_spec"]]
    kind, context = tree["type"], tree["context"]
    if kind is not None and not _opens_without_import(kind, context):
        names = _field_names(_parsed(context), len(children))
        if names is not None:
            kind, context = "builtins.dict" if builtin_only else _RECORD, json.dumps(names)
        elif builtin_only:
            kind, context = "builtins.tuple", "null"
        else:
            kind, context = _PARTS, json.dumps([kind, context])
    return {"type": kind, "context": context, "children_spec": children}


def _opens_without_import(kind: str, context: Any) -> bool:
    """Torch would import the module that a file names for an enum key, or for a defaultdict's factory."""
    registered = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    if kind == "collections.namedtuple":
        return context in registered
    if kind == "collections.defaultdict":
        return context["default_factory_module"] == "builtins" and context["default_factory_name"] in _FACTORIES
    if not caches.can_rebuild(_parsed(context)) or not caches.register(kind):
        return False
    if not isinstance(context, str):
        return True
    keys: set[str] = set()
    with suppress(ValueError):  # a class may have a format of its own
        json.loads(context, object_hook=keys.update)
    return "__enum__" not in keys


def _parsed(context: Any) -> Any:
    """A class may have a format of its own, which stays as it is."""
    with suppress(ValueError, TypeError):
        return json.loads(context)
    return context


def _field_names(context: Any, count: int) -> list[str] | None:
    """A Hugging Face output lists its fields; a dataclass lists those that are set, then those that are None."""
    if not isinstance(context, list):
        return None
    names = context[0] if context and isinstance(context[0], list) else context
    return names if len(names) == count and all(isinstance(name, str) for name in names) else None


def keys_of(spec: pytree.TreeSpec) -> list[Any] | None:
    """The key or field name of each child, where the structure records them."""
    if spec.type is Parts:
        return None
    if spec.type in pytree.STANDARD_DICT_TYPES:
        return list(spec.context[1] if spec.type is defaultdict else spec.context)
    return _field_names(list(getattr(spec.context, "_fields", ())) or spec.context, spec.num_children)


def flatten(spec: pytree.TreeSpec, value: Any) -> list[Any]:
    """Like `flatten_up_to`, but an object and its stand-in pass for each other. Raises `ValueError`."""
    if spec.is_leaf():
        return [value]
    pairs = zip(spec.children(), _children(spec, value), strict=True)
    return [leaf for child_spec, child in pairs for leaf in flatten(child_spec, child)]


def _children(spec: pytree.TreeSpec, value: Any) -> list[Any]:
    if spec.type is type(value) is dict and list(value) == spec.context:
        return list(value.values())
    is_class = spec.type not in (tuple, list, deque, *pytree.STANDARD_DICT_TYPES)
    if is_class and (spec.type is Record or isinstance(value, Record) or type(value) is dict):
        return _by_name(keys_of(spec), value)
    if spec.type is Parts or (is_class and type(value) in (Parts, tuple)):
        return _by_position(spec, value)
    one_level = pytree.TreeSpec(spec.type, spec.context, [pytree.tree_structure(0)] * spec.num_children)
    return one_level.flatten_up_to(value)


def _by_name(names: list[str] | None, value: Any) -> list[Any]:
    """A field that was None at export is not in the structure, and must be None still."""
    fields = value if isinstance(value, Mapping) else _attributes(value)
    if names is None or not {name for name, field in fields.items() if field is not None} <= set(names) <= set(fields):
        raise ValueError(f"it has the fields {list(fields)}, and had {names or 'none with a name'}.")
    return [fields[name] for name in names]


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _by_position(spec: pytree.TreeSpec, value: Any) -> list[Any]:
    """A plain tuple or namedtuple passes for any object of as many parts. Anything else must have the same state."""
    if isinstance(value, Parts):
        children, origin = list(value), value.origin
    elif isinstance(value, tuple):
        children, origin = list(value), _origin(spec.type, spec.context)
    elif type(value) in pytree.SUPPORTED_NODES or caches.register(caches.name_of(type(value))):
        children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
        origin = _origin(type(value), context)
    else:
        raise ValueError(
            f"torch cannot take a {type(value).__name__} apart. Register it, or pass its parts as a tuple."
        )
    expected = _origin(spec.type, spec.context)
    if origin[0] != expected[0]:
        raise ValueError(f"it is a {origin[0]}, and was a {expected[0]}.")
    if origin != expected or len(children) != spec.num_children:
        raise ValueError(f"the {expected[0]} has other parts or settings.")
    return list(children)


def _origin(kind: Any, context: Any) -> list[Any]:
    """What a file has for a class and its state."""
    if kind is Parts:
        return list(context)
    node = pytree.SUPPORTED_SERIALIZED_TYPES[kind]
    return [node.serialized_type_name, (node.to_dumpable_context or json.dumps)(context)]
