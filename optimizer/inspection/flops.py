"""Estimates an op's arithmetic at the example's sizes. Only products count, and a multiply-add counts as two."""

from math import prod

from frostfold.inspection.listing import Op
from frostfold.inspection.spellings import family, is_convolution, is_transposed

# Which operand ends in the dimension that is summed over.
_LEFT_OPERAND = dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot"), 0) | {"addmm": 1, "baddbmm": 1}


def flops(op: Op) -> int:
    if not (op.makes and op.makes[0].meta and op.tensors):
        return 0
    return 2 * _multiply_adds(op, family(op.kind))


def _multiply_adds(op: Op, kind: str) -> int:
    if kind in _LEFT_OPERAND:
        return prod(op.makes[0].example_shape) * op.tensors[_LEFT_OPERAND[kind]].example_shape[-1]
    if is_convolution(kind):
        weight = op.arguments.get("weight") or op.arguments.get("W") or op.tensors[1]
        positions = op.tensors[0] if is_transposed(op) else op.makes[0]
        return prod(positions.example_shape) * prod(weight.example_shape[1:])
    if kind == "scaled_dot_product_attention":
        query, key, value = (edge.example_shape for edge in op.tensors[:3])
        return prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        matrices = (edge.example_shape for edge in op.arguments["params"] if len(edge.example_shape) == 2)
        return prod(op.tensors[0].example_shape[:-1]) * sum(map(prod, matrices))
    if kind == "einsum" and len(op.tensors) == 2:
        return _einsum(op.arguments["equation"], [edge.example_shape for edge in op.tensors])
    return 0


def _einsum(equation: str, shapes: list[list[int]]) -> int:
    sizes: dict[str, int] = {}
    for term, shape in zip(equation.replace(" ", "").partition("->")[0].split(","), shapes, strict=True):
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        for letter, size in zip(
            f"{head}.{tail}", [*shape[: len(head)], prod(shape[len(head) : end]), *shape[end:]], strict=True
        ):
            sizes[letter] = max(size, sizes.get(letter, 0))
    return prod(sizes.values())
