"""What one op does besides computing its result: what it aliases, writes or draws.

Schemas are the starting point. The tables hold what they leave out.
"""

import math
import operator
from functools import cache
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export.graph_signature import CustomObjArgument
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from frostfold.graph.nodes import (
    ancestors,
    arguments,
    aten,
    dtype,
    example,
    fake,
    is_getitem,
    is_tensor,
    nodes_in,
    operand,
    packet,
    placeholders,
    results,
    subgraphs,
    walk,
)
from frostfold.graph.tensors import share_storage


def named(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split() if hasattr(aten, name))


KNOWN_NAMESPACES = frozenset({"aten", "prims", "quantized_decomposed", "mkldnn"})
DROPOUTS = named(
    "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_ "
    "feature_alpha_dropout feature_alpha_dropout_"
)
CASTS = named("to _to_copy type_as")
RESHAPES = named("view reshape _unsafe_view flatten unflatten squeeze unsqueeze ravel")
PERMUTES = named("permute transpose t numpy_T mT swapaxes swapdims movedim")
# Always a view, whatever the input's strides.
TRUE_VIEWS = PERMUTES | named(
    "view _unsafe_view squeeze unsqueeze unflatten slice select narrow expand split split_with_sizes chunk unbind "
    "alias detach diagonal unfold"
)
# These see the storage behind a tensor, not only its elements.
STORAGE_READERS = named(
    "as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias _reshape_alias_copy set_ set "
    "sym_stride stride sym_storage_offset storage_offset is_contiguous sym_is_contiguous is_set_to resize resize_as"
)
# These fail on some strides.
_STRIDE_BOUND = named("view_as_complex view_as_complex_copy view_as") | {aten.view.dtype, aten.view_copy.dtype}
_UNDECLARED_ALIASES = DROPOUTS | named(
    "type_as _unsafe_view unsafe_split unsafe_chunk unsafe_split_with_sizes broadcast_tensors meshgrid atleast_1d "
    "atleast_2d atleast_3d sum_to_size cartesian_prod to_dense lift data dequantize conj_physical"
)
_ALWAYS_FRESH = named(
    "linear matmul conv1d conv2d conv3d layer_norm rms_norm batch_norm group_norm softmax scaled_dot_product_attention"
)
_UNINITIALIZED = named("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_OUTSIDE_WORLD = named("from_file save _print _make_dep_token")
_FALLIBLE = ("linalg_", "cholesky", "inverse", "index", "gather", "scatter", "take", "embedding", "one_hot")
_SCALAR_FUNCTIONS = (torch.sym_int, torch.sym_float, torch.sym_ite, torch.sym_max, torch.sym_min, torch.sym_not, round)
_HOLDERS = (torch.Tensor, list, tuple, CustomObjArgument)
_SCALAR_MODULES = (operator.add.__module__, math.__name__)


def is_arithmetic_on_sizes(node: Node) -> bool:
    target = node.target
    return (
        target in _SCALAR_FUNCTIONS
        or getattr(target, "__module__", None) in _SCALAR_MODULES
        or getattr(target, "__name__", "").startswith(("sym_", "_sym_"))
    ) and not isinstance(target, OpOverload)


def switches_mode(node: Node) -> bool:
    """A plain Python call, such as entering `vmap`, which changes what the ops after it mean."""
    is_op = isinstance(node.target, (OpOverload, HigherOrderOperator))
    return node.op == "call_function" and not is_op and not is_arithmetic_on_sizes(node)


def is_opaque(node: Node) -> bool:
    """A custom op, control flow or a region: it must run where and as often as it did."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in KNOWN_NAMESPACES or packet(node) in _OUTSIDE_WORLD
    return node.op == "call_function" and not is_arithmetic_on_sizes(node)


def is_check(node: Node) -> bool:
    """An op that returns nothing, and is there for the error that it may raise."""
    if not isinstance(node.target, OpOverload):
        return False
    return not node.target._schema.returns or "assert" in node.target.name()


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if packet(node) in _UNINITIALIZED:
        return True
    if torch.Tag.nondeterministic_seeded not in node.target.tags and packet(node) not in DROPOUTS:
        return False
    given = arguments(node)
    switched_off = given.get("train") is False or given.get("training") is False
    never_drops = given.get("dropout_p", given.get("dropout")) == 0 or (packet(node) in DROPOUTS and given["p"] == 0)
    return not (switched_off or never_drops)


def updates_statistics(node: Node) -> list[Node]:
    """The running statistics that a norm layer in training mode writes."""
    if not isinstance(node.target, OpOverload) or not _has_statistics(node.target):
        return []
    given = arguments(node)
    training = given.get("training", given.get("use_input_stats", "update" in node.target.name()))
    return nodes_in([given["running_mean"], given["running_var"]]) if training else []


@cache
def _has_statistics(op: OpOverload) -> bool:
    return "functional" not in op.name() and any(argument.name == "running_var" for argument in op._schema.arguments)


@cache
def _annotated(op: OpOverload, written_only: bool) -> tuple[str, ...]:
    aliased: Any = (argument for argument in op._schema.arguments if argument.alias_info is not None)
    return tuple(argument.name for argument in aliased if argument.alias_info.is_write or not written_only)


def _annotated_inputs(node: Node, *, written_only: bool) -> list[Node]:
    names = _annotated(node.target, written_only)
    return nodes_in([arguments(node)[name] for name in names]) if names else []


def _tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(fake(source), _HOLDERS)]


def written_inputs(node: Node) -> list[Node]:
    if isinstance(node.target, OpOverload):
        return _annotated_inputs(node, written_only=True) + updates_statistics(node)
    if not is_opaque(node):
        return []
    bodies = subgraphs(node)
    if bodies and not any(_writes_an_operand(body.graph) for body in bodies):
        return []
    return _tensor_inputs(node)


def _writes_an_operand(graph: torch.fx.Graph) -> bool:
    targets = [target for node in graph.nodes for target in written_inputs(node)]
    return not set(placeholders(graph)).isdisjoint(storage_of(*targets))


def may_fail_on_values(node: Node) -> bool:
    """Such as an index out of range, a singular matrix, or an integer division by zero."""
    name = getattr(packet(node), "__name__", "")
    divides = (
        name in ("div", "floor_divide", "remainder", "fmod") and is_tensor(node) and not dtype(node).is_floating_point
    )
    return divides or (name.startswith(_FALLIBLE) and name != "linalg_vector_norm")


def reads_storage(node: Node) -> bool:
    """A custom object may keep a tensor that it is given, and read it in any later call."""
    if is_opaque(node) and any(isinstance(fake(source), CustomObjArgument) for source in node.all_input_nodes):
        return True
    if packet(node) is aten._assert_tensor_metadata:
        return arguments(node)["stride"] is not None
    if isinstance(node.target, HigherOrderOperator):
        return any(reads_storage(inner) for body in subgraphs(node) for inner in walk(body.graph))
    return packet(node) in STORAGE_READERS


def changes_metadata(node: Node) -> bool:
    """An op such as `t_`, after which an earlier node's recorded shape no longer holds."""
    in_place_view = isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags
    return in_place_view and packet(node) is not aten.detach_


def depends_on_strides(node: Node) -> bool:
    """Random ops fill their result in memory order, and a custom kernel may assume anything."""
    return is_random(node) or is_opaque(node) or packet(node) in _STRIDE_BOUND or node.target in _STRIDE_BOUND


def loses_precision_by_layout(node: Node) -> bool:
    """In channels-last, group norm takes the variance as E[x^2] - E[x]^2, which is noise where the mean is large."""
    return packet(node) in (aten.group_norm, aten.native_group_norm)


def aliased_inputs(node: Node) -> list[Node]:
    """The inputs whose storage the result may share."""
    if node.op != "call_function":
        return []
    if is_getitem(node):
        # The results of one op share storage with each other only by way of its inputs.
        return [operand(node)] if aliased_inputs(operand(node)) else []
    if is_opaque(node):
        return _aliased_operands(node)
    op = node.target
    if not isinstance(op, OpOverload):
        return []
    if packet(node) is aten.type_as:  # torch asserts the dtype before every other cast
        return [operand(node)]
    if packet(node) in CASTS and dtype(node) != dtype(operand(node)):
        return []
    if declared := _annotated_inputs(node, written_only=False):
        return declared
    if packet(node) is aten.einsum:
        return _tensor_inputs(node) if len(arguments(node)["tensors"]) == 1 else []
    if packet(node) in _UNDECLARED_ALIASES:
        return _tensor_inputs(node)
    return _observed_aliases(node) if _is_composite(op) else []


def _aliased_operands(node: Node) -> list[Node]:
    bodies = [body.graph for body in subgraphs(node)]
    if not bodies or any(
        value.op == "placeholder" for body in bodies for value in storage_of(*nodes_in(results(body)))
    ):
        return _tensor_inputs(node)
    # A loop that never runs returns what it started with.
    return nodes_in(node.args[2]) if "while_loop" in str(node.target) else []


@cache
def _is_composite(op: OpOverload) -> bool:
    composite = torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    return composite and op.overloadpacket not in _ALWAYS_FRESH


def _observed_aliases(node: Node) -> list[Node]:
    """Torch does not hold a composite op to its schema, so run it on meta tensors and look."""
    sources = [source for source in node.all_input_nodes if is_tensor(source)]
    try:
        stand_ins = {source: _on_meta(fake(source)) for source in node.all_input_nodes}
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), stand_ins.__getitem__)
        outputs = [leaf for leaf in tree_leaves(node.target(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]  # type: ignore[operator]
    except Exception:
        return sources
    return [source for source in sources if any(share_storage(out, stand_ins[source]) for out in outputs)]


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return example(value)
    sizes, strides = ([*map(example, extents)] for extents in (value.shape, value.stride()))
    return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")


def storage_of(*values: Node) -> list[Node]:
    """The values, and all that they may be views of."""
    return ancestors(values, aliased_inputs)


def is_true_view(node: Node) -> bool:
    if is_getitem(node):
        return is_true_view(operand(node))
    return packet(node) in TRUE_VIEWS


def view_base(node: Node) -> Node:
    """The value whose storage this one is certain to share."""
    while is_true_view(node):
        node = operand(node)
    return node
