"""Refuses text in a program's JSON that torch would evaluate, import or paste into Python source."""

import ast
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

_TARGET = re.compile(
    r"torch\.ops\.[A-Za-z_]\w*\.\w+(\.(?!__|_op$|_op_dk$)\w+)?"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|xor|not_"
    r"|lshift|rshift)|math\.(ceil|floor|trunc)|builtins\.round|torch\._?sym_\w+"
    r"|torch\._functorch\.predispatch\.[a-z_]+",
    re.ASCII,
)
_TOUCHES_FILES = re.compile(r"torch\.ops\.(aten\.(from_file|save)|debugprims|prim|profiler)\b")
_SYMPY_CALLS = frozenset(
    "Symbol Integer Rational Float Add Mul Pow Max Min Abs Mod Equality Unequality Eq Ne StrictLessThan "
    "LessThan StrictGreaterThan GreaterThan And Or Not Piecewise ExprCondPair floor ceiling FloorDiv "
    "ModularIndexing Where PythonMod CleanDiv CeilToInt FloorToInt CeilDiv LShift RShift PowByNatural "
    "FloatPow FloatTrueDiv IntTrueDiv IsNonOverlappingAndDenseIndicator TruncToFloat TruncToInt RoundToInt "
    "RoundDecimal ToFloat Identity".split()
)
_SYMPY_TEXT = re.compile(r"(Symbol\('[A-Za-z]+\d+'|Float\('[-+.e\d]+')")
_GUARD_CALLS = _SYMPY_CALLS | {"max", "min", "abs", "int", "float", "round", "len"}
_GUARD_METHODS = re.compile(r"size|stride|storage_offset|dim|ndimension|floor|ceil|trunc|sqrt|isnan|log2|_?sym_\w+")
# Attributes that lead from data to the interpreter's insides.
_INTERNALS = re.compile(r"_|(gi|cr|ag|f|tb|co)_")
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.keyword, ast.Tuple, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_WEIGHT_NAME_KEYS = ("parameter_name", "buffer_name", "tensor_constant_name")


class Suspicious(Exception):
    pass


def parse(text: bytes) -> Any:
    return json.loads(text, object_hook=_screen)


def _screen(item: dict[str, Any]) -> dict[str, Any]:
    for key in item.keys() & _CHECKS.keys():
        what, is_harmless = _CHECKS[key]
        # In the tables of values, keys are the model's own names, and entries are objects.
        texts = item[key] if isinstance(item[key], list) else [item[key]]
        for text in texts:
            if isinstance(text, str) and not is_harmless(text):
                raise Suspicious(f"{what} {text[:80]!r}")
    return item


def _is_name(text: str) -> bool:
    return not text or text.isidentifier()


def _is_weight_name(text: str) -> bool:
    return text.isprintable() and '"' not in text and "\\" not in text


def _is_op(text: str) -> bool:
    return bool(_TARGET.fullmatch(text)) and not _TOUCHES_FILES.match(text)


def _syntax_tree(text: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [ast.Pass()]


@cache
def _is_size_expression(text: str) -> bool:
    # Sympy parses string arguments again, so only a symbol's name and a float's digits may be strings.
    unquoted = _SYMPY_TEXT.sub("Symbol(0", text)
    return not re.search("['\"]", unquoted) and all(
        isinstance(node, _SYNTAX) and (not isinstance(node, ast.Call) or _is_sympy_call(node.func))
        for node in _syntax_tree(unquoted)
    )


def _is_sympy_call(function: ast.expr) -> bool:
    name = function.id if isinstance(function, ast.Name) else ""
    return name in _SYMPY_CALLS or name.startswith(("OpaqueUnaryFn_", "BitwiseFn_"))


def _is_guard(text: str) -> bool:
    # Torch also pastes a guard between double quotes, as its error message.
    return _is_weight_name(text) and all(map(_is_guard_part, _syntax_tree(text)))


def _is_guard_part(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return bool(_GUARD_METHODS.fullmatch(node.attr)) or not _INTERNALS.match(node.attr)
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute):
            return bool(_GUARD_METHODS.fullmatch(node.func.attr))
        return isinstance(node.func, ast.Name) and node.func.id in _GUARD_CALLS
    if isinstance(node, ast.Name):
        return node.id in _GUARD_CALLS or node.id in ("L", "math", "torch", "inf")
    return isinstance(node, (*_SYNTAX, ast.Subscript))


_CHECKS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "name": ("the name", _is_name),
    "as_name": ("the name", _is_name),
    "forward_arg_names": ("the argument name", _is_name),
    "target": ("the op", _is_op),
    "as_operator": ("the op", _is_op),
    "expr_str": ("the size expression", _is_size_expression),
    "guards_code": ("the guard", _is_guard),
    **dict.fromkeys(_WEIGHT_NAME_KEYS, ("the weight name", _is_weight_name)),
}
