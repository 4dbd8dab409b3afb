"""Refuses text in a program's JSON that torch would evaluate, import or paste into Python source.

Only strings are judged here. The decoder refuses anything else in a place where the schema has a string.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from frostfold.files import expressions

# The decoder also requires that a name under `torch.ops` leads to an op.
_TARGET = re.compile(
    r"torch\.ops\.[A-Za-z_]\w*\.\w+(\.(?!__|_op$|_op_dk$)\w+)?"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|xor|not_"
    r"|lshift|rshift)|math\.(ceil|floor|trunc)|builtins\.round|torch\._?sym_\w+"
    r"|torch\._functorch\.predispatch\.(?!__)[a-z_]+",
    re.ASCII,
)
_REACHES_OUTSIDE = re.compile(
    r"torch\.ops\.((aten\.(from_file|save)|debugprims|prim|profiler|load_library|import_module)\b"
    r"|higher_order\.\w*(triton|asm|delegate|compiled|leaf_function|bypassing))"
)
_WEIGHT_NAME_KEYS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")


class Suspicious(Exception):
    """The message names the text that could run as code."""


def parse(text: bytes) -> Any:
    return json.loads(text, object_hook=_screen)


def _screen(item: dict[str, Any]) -> dict[str, Any]:
    for key in item:
        if key in _CHECKS:
            if key == "expr_str" and isinstance(item[key], str):
                item[key] = expressions.respelled(item[key])
            what, is_harmless = _CHECKS[key]
            # A model may call one of its values "name" or "target". Its entry is then an object, and is passed over.
            for text in item[key] if isinstance(item[key], list) else (item[key],):
                if isinstance(text, str) and not is_harmless(text):
                    raise Suspicious(f"{what} {text[:80]!r}")
    return item


def _is_name(text: str) -> bool:
    return not text or text.isidentifier()


def _fits_in_quotes(text: str) -> bool:
    return not re.search(r'["\x00-\x1f]|\\$', text)


@lru_cache(4096)
def _is_op(text: str) -> bool:
    return bool(_TARGET.fullmatch(text)) and not _REACHES_OUTSIDE.match(text)


def _is_guard(text: str) -> bool:
    """Torch also pastes a guard between double quotes, as its error message."""
    return _fits_in_quotes(text) and expressions.is_guard(text)


_CHECKS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "name": ("the name", _is_name),
    "as_name": ("the name", _is_name),
    "forward_arg_names": ("the argument name", _is_name),
    "target": ("the op", _is_op),
    "as_operator": ("the op", _is_op),
    "expr_str": ("the size expression", expressions.is_size_expression),
    "guards_code": ("the guard", _is_guard),
    **dict.fromkeys(_WEIGHT_NAME_KEYS, ("the weight name", _fits_in_quotes)),
}
