"""The names that one op goes by: in place, decomposed, or lowered to a kernel."""

import re

from frostfold.common import op_traits
from frostfold.inspection.listing import Op

_KERNEL_PREFIXES = "|".join(re.escape(prefix) for table in op_traits.TABLES for prefix in table.kernel_prefixes.split())
_DECORATION = re.compile(
    rf"^(_|native_|unsafe_|safe_|fused_|{_KERNEL_PREFIXES})*"
    r"|(_legit|_no_training|_functional|_no_update|_with_update|_with_indices|_impl_index|_pointwise|_copy)*_*$"
)
_SAME_OP = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "and": "bitwise_and", "or": "bitwise_or"}
_SAME_OP |= dict.fromkeys(("feature_dropout", "alpha_dropout", "feature_alpha_dropout"), "dropout")
_ALIASES = [
    set(group.split("="))
    for group in (
        "cat=concat=concatenate clamp=clip item=local_scalar_dense abs=absolute neg=negative sub=subtract mul=multiply "
        "div=divide=true_divide trunc=fix movedim=moveaxis transpose=swapaxes=swapdims vstack=row_stack outer=ger "
        "ge=greater_equal gt=greater le=less_equal lt=less ne=not_equal sigmoid=special_expit erf=special_erf "
        "softmax=special_softmax log_softmax=special_log_softmax matmul=linalg_matmul inverse=linalg_inv "
        "acos=arccos asin=arcsin atan=arctan atan2=arctan2 acosh=arccosh asinh=arcsinh atanh=arctanh"
    ).split()
]
# Here `_copy` is the op's meaning, and not the functional spelling of a view.
_COPYING = {"index_copy", "index_copy_"}
_AUGMENTED = re.compile(r"__i(and|or|xor|lshift|rshift)__")


def is_in_place(kind: str) -> bool:
    return (kind.endswith("_") and not kind.endswith("__")) or bool(_AUGMENTED.fullmatch(kind))


def family(kind: str) -> str:
    """`batch_norm` for `_native_batch_norm_legit_no_training`, and `relu` for `relu_`."""
    if kind in _COPYING:
        return kind.removesuffix("_")
    plain = _DECORATION.sub("", _AUGMENTED.sub(r"\1", kind))
    return "scaled_dot_product_attention" if re.match(r"scaled_dot_product_.*attention", plain) else plain


def is_convolution(kind: str) -> bool:
    return bool(re.fullmatch(r"conv(olution(_transpose)?|(_transpose)?[123]d)", family(kind)))


def is_transposed(op: Op) -> bool:
    return "transpose" in op.kind or bool(op.arguments.get("transposed"))


def spellings(op: Op) -> set[str]:
    """Every name that a user may mean this op by."""
    plain = family(op.kind)
    names = {op.kind, plain, _SAME_OP.get(plain, plain)}.union(*(group for group in _ALIASES if plain in group))
    if is_convolution(op.kind):
        dimensions = len(op.makes[0].example_shape) - 2
        by_rank = f"conv_transpose{dimensions}d" if is_transposed(op) else f"conv{dimensions}d"
        names |= {"convolution", by_rank if plain.startswith("convolution") else plain}
    return names | _epilogues(op)


def _epilogues(op: Op) -> set[str]:
    """The ops that a library's kernel applies to its own result."""
    names = set()
    for table in op_traits.TABLES:
        if op.name.startswith(f"{table.namespace}."):
            fused = (op.arguments.get(argument) for argument in table.epilogue_arguments.split())
            names |= {table.epilogue_names.get(name, name) for name in fused if name and name != "none"}
    return names
