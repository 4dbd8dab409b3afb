"""Whether a size expression or a guard is arithmetic on sizes, and quick to evaluate. Torch runs both as Python."""

import ast
import math
import re
from functools import lru_cache

from frostfold.files import limits

_SYMPY_CALLS = frozenset(
    "Symbol Integer Rational Float Add Mul Pow Max Min Abs Mod Equality Unequality Eq Ne StrictLessThan "
    "LessThan StrictGreaterThan GreaterThan And Or Not Piecewise ExprCondPair floor ceiling FloorDiv "
    "ModularIndexing Where PythonMod CleanDiv CeilToInt FloorToInt CeilDiv LShift RShift PowByNatural "
    "FloatPow FloatTrueDiv IntTrueDiv IsNonOverlappingAndDenseIndicator TruncToFloat TruncToInt RoundToInt "
    "RoundDecimal ToFloat Identity".split()
)
# Sympy parses string arguments again, so only a symbol's name and a float's digits may be strings.
_SYMPY_TEXT = re.compile(r"Symbol\('[A-Za-z]+\d+'|Float\('-?[.\d]+(e[-+]?\d{1,3})?'(, precision=\d{1,3})?(?=\))")
# Stock torch reads these as undefined functions, and writes them so if it saves the program again.
_UNKNOWN_TO_SYMPY = re.compile(r"Function\('((OpaqueUnaryFn|BitwiseFn)_\w+)'\)")
_GUARD_CALLS = _SYMPY_CALLS | {"max", "min", "abs", "int", "float", "round", "len"}
_GUARD_METHODS = re.compile(r"size|stride|storage_offset|dim|ndimension|floor|ceil|trunc|sqrt|isnan|log2|_?sym_\w+")
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.Tuple, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def respelled(text: str) -> str:
    """`Function('f')(x)` as `f(x)`, for the functions that stock torch saves in that form."""
    return _UNKNOWN_TO_SYMPY.sub(r"\1", text)


@lru_cache(4096)
def is_size_expression(text: str) -> bool:
    unquoted = _SYMPY_TEXT.sub("Symbol(size", text)
    return not re.search("['\"]", unquoted) and all(map(_is_size_part, _parts(unquoted)))


def _is_size_part(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = _name(node)
        is_known = name in _SYMPY_CALLS or name.startswith(("OpaqueUnaryFn_", "BitwiseFn_"))
        return is_known and isinstance(node.func, ast.Name) and (name == "Symbol" or not node.keywords)
    return isinstance(node, (*_SYNTAX, ast.keyword))


def is_guard(text: str) -> bool:
    parts = _parts(text)
    owners = {part.value for part in parts if isinstance(part, ast.Attribute)}
    modules = {part for part in parts if isinstance(part, ast.Name) and part.id in ("math", "torch")}
    # A module may appear only before a dot, so that it cannot be passed on.
    return modules <= owners and all(map(_is_guard_part, parts))


def _is_guard_part(node: ast.AST) -> bool:
    """No keywords: `max(..., key=f)` would call `f`."""
    if isinstance(node, ast.Attribute):
        is_field = not isinstance(node.value, ast.Name) and not node.attr.startswith("__")
        return is_field or bool(_GUARD_METHODS.fullmatch(node.attr)) or node.attr in ("inf", "nan")
    if isinstance(node, ast.Call):
        is_method = isinstance(node.func, ast.Attribute)
        return bool(_GUARD_METHODS.fullmatch(_name(node))) if is_method else _name(node) in _GUARD_CALLS
    if isinstance(node, ast.Name):
        return node.id in _GUARD_CALLS or node.id in ("L", "math", "torch", "inf")
    return isinstance(node, (*_SYNTAX, ast.Subscript))


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def _parts(text: str) -> list[ast.AST]:
    """Every node of its syntax tree. Text that does not parse gives a statement, which no check admits."""
    if len(text) > limits.EXPRESSION_LENGTH:
        raise limits.Exceeded(f"has an expression of over {limits.EXPRESSION_LENGTH:,} characters")
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, MemoryError):
        return [ast.Pass()]
    _bits(tree.body)
    return list(ast.walk(tree))


def _bits(node: ast.AST) -> float:
    """About how many bits the value takes if all sizes are small. `9**9**9` would keep Python busy for hours."""
    if isinstance(node, ast.Constant):
        return math.log2(max(abs(node.value), 1)) if isinstance(node.value, (int, float)) else 0
    operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    kind = _name(node) if isinstance(node, ast.Call) else type(getattr(node, "op", node)).__name__
    parts = list(map(_bits, operands))
    if isinstance(node, ast.Call):
        del parts[0]  # the function's name
    parts = parts or [1]
    if isinstance(node, ast.BinOp) and any(map(_is_sequence, operands)):
        bits = math.inf  # a text or tuple that is repeated or formatted
    elif kind in ("Pow", "PowByNatural") and not _has_float_base(node):
        bits = max(parts[0], 1) * 2 ** min(parts[-1], 64)
    elif kind in ("LShift", "RShift", "RoundDecimal", "round") and len(parts) > 1:
        bits = parts[0] + 2 ** min(parts[-1], 64)
    elif kind.endswith("log2"):
        bits = math.log2(max(parts[0], 1))
    elif kind in ("Pow", "FloatPow") or kind.startswith("OpaqueUnaryFn_"):
        bits = max(*parts, 64)
    elif kind in ("Mul", "Mult"):
        bits = sum(parts)
    elif kind in ("Add", "Sub"):
        bits = max(parts) + 1
    else:
        bits = max(parts)
    if bits > limits.EXPRESSION_BITS:
        raise limits.Exceeded(f"has an expression whose value could take over {limits.EXPRESSION_BITS:,} bits")
    return bits


def _has_float_base(power: ast.AST) -> bool:
    """Such a power is a float, which cannot grow."""
    return isinstance(power, ast.BinOp) and isinstance(power.left, ast.Constant) and isinstance(power.left.value, float)


def _is_sequence(node: ast.AST) -> bool:
    return isinstance(node, ast.Tuple) or (isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)))
