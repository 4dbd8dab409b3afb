"""Takes an op apart, but only if its pieces will then join a group."""

from collections.abc import Collection
from functools import cache
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from frostfold.analysis import ops
from frostfold.analysis.effects import Effects
from frostfold.analysis.layouts import has_same_layout
from frostfold.graph.nodes import fake, inherit_origin, is_tensor, packet, results
from frostfold.graph.program import Program
from frostfold.graph.subgraphs import inline
from frostfold.rewriting.passes.grouping import Predicate

# Core ATen keeps these whole.
_FURTHER = ops.named(
    "native_layer_norm native_batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit gelu "
    "_softmax _log_softmax hardtanh leaky_relu elu addmm"
)


@cache
def _table() -> dict[Any, Any]:
    return {**core_aten_decompositions(), **get_decompositions(list(_FURTHER))}


def decompose_into_groups(program: Program, is_fusable: Predicate, allowed: Collection[Any]) -> None:
    """The last piece must be fusable, and so must a reader of the result or, if every piece is, an input."""
    effects = Effects(program)

    def joins(node: Node) -> bool:
        return node.op == "call_function" and effects.is_stable(node) and is_fusable(node)

    for node in list(program.graph.nodes):
        is_allowed = node.target in allowed or packet(node) in allowed
        if not is_allowed or not effects.is_stable(node) or not is_tensor(node) or is_fusable(node):
            continue
        has_reader, has_input = any(map(joins, node.users)), any(map(joins, node.all_input_nodes))
        if not (has_reader or has_input):
            continue
        body = _pieces(program, node)
        pieces = [piece for piece in body.graph.nodes if piece.op == "call_function"]
        (last,) = results(body.graph)
        if last not in pieces or not is_fusable(last) or not has_same_layout(fake(last), fake(node)):
            continue
        if not any(map(ops.written_inputs, pieces)) and (has_reader or all(map(is_fusable, filter(is_tensor, pieces)))):
            for piece in pieces:
                inherit_origin(piece, node)
            inline(node, body, node.all_input_nodes)


def _pieces(program: Program, node: Node) -> GraphModule:
    sources, op = node.all_input_nodes, node.target

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        return op(*args, **kwargs)  # type: ignore[operator]

    values = [program.fakes.copy(fake(source)) if is_tensor(source) else fake(source) for source in sources]
    with program.fakes.active(), enable_python_dispatcher():
        body: GraphModule = make_fx(call, _table())(*values)
    body.graph.eliminate_dead_code()
    return body
