"""Reads the name of an op as people type it, and refuses one that does not exist."""

import operator
import re
from collections.abc import Collection

from frostfold.common.errors import UnusableInput, suggestion
from frostfold.inspection.spellings import family, is_in_place

_PREFIX = re.compile(r"^(torch\.)?(ops\.|nn\.functional\.)?(aten\.|higher_order\.)?")


def resolve_op(typed: str, present: Collection[str], imports: tuple[str, ...] = ()) -> str:
    """The name to look for among an op's `spellings`. An overload stands for its whole op."""
    name = _PREFIX.sub("", typed.strip().replace("::", "."))
    if name not in present:
        known = _registered(imports)
        if name not in known:
            hint = suggestion(name.lower(), {*present, *known.values()})
            raise UnusableInput(f"There is no op '{typed}'.{hint or ' For a custom op, pass --import.'}")
        name = known[name]
    return name if is_in_place(name) or "." in name else family(name)


def _registered(imports: tuple[str, ...]) -> dict[str, str]:
    """Every op that torch knows, with and without its overload."""
    import torch

    from frostfold.common.user_modules import import_modules

    import_modules(imports)
    known = {name: name for name in (*torch._ops._higher_order_ops, *(f"operator.{name}" for name in dir(operator)))}
    for schema in torch._C._jit_get_all_schemas():
        kind = schema.name.removeprefix("aten::").replace("::", ".")
        known |= {kind: kind, f"{kind}.{schema.overload_name or 'default'}": kind}
    return known
