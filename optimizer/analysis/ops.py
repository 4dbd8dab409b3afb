"""What one op does besides computing its result: what it aliases, writes or draws.

Schemas are the starting point. `common.op_traits` holds what they leave out.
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

from frostfold.common import op_traits
from frostfold.common.op_traits import Trait
from frostfold.graph.nodes import (
    ancestors,
    arguments,
    aten,
    dtype,
    example,
    fake,
    has,
    is_getitem,
    is_tensor,
    nodes_in,
    op_name,
    operand,
    packet,
    placeholders,
    results,
    subgraphs,
    walk,
)
from frostfold.graph.tensors import share_storage


def named(names: str) -> frozenset[Any]:
    """ATen's ops of these names, without overloads."""
    return frozenset(getattr(aten, name) for name in names.split())


def with_trait(trait: Trait) -> frozenset[Any]:
    """ATen's ops that have a trait, to match nodes against or to root a rule in."""
    names = op_traits.names_with(trait)
    return named(" ".join(name.removeprefix("aten.") for name in names if name.startswith("aten.")))


DROPOUTS = with_trait(Trait.DROPOUT)
CASTS = with_trait(Trait.CAST)
RESHAPES = with_trait(Trait.RESHAPE)
PERMUTES = with_trait(Trait.PERMUTE)
TRUE_VIEWS = with_trait(Trait.VIEW)

_BIT_CASTS = (aten.view.dtype, aten.view_copy.dtype)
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
        is_known = node.target.namespace in op_traits.NAMESPACES or op_name(node.target) in op_traits.PURE_CUSTOM_OPS
        return not is_known or has(node, Trait.EXTERNAL_EFFECT)
    return node.op == "call_function" and not is_arithmetic_on_sizes(node)


def is_check(node: Node) -> bool:
    """An op that returns nothing, and is there for the error that it may raise."""
    if not isinstance(node.target, OpOverload):
        return False
    return not node.target._schema.returns or "assert" in node.target.name()


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if has(node, Trait.UNINITIALIZED):
        return True
    if torch.Tag.nondeterministic_seeded not in node.target.tags and packet(node) not in DROPOUTS:
        return False
    given = arguments(node)
    switched_off = given.get("train") is False or given.get("training") is False
    never_drops = given.get("dropout_p", given.get("dropout")) == 0 or (packet(node) in DROPOUTS and given["p"] == 0)
    return not (switched_off or never_drops)


def updates_statistics(node: Node) -> list[Node]:
    """The running statistics that a norm layer writes."""
    if not isinstance(node.target, OpOverload) or not _has_statistics(node.target):
        return []
    given = arguments(node)
    return nodes_in([given[name] for name in op_traits.written_arguments(op_name(node.target), given)])


@cache
def _has_statistics(op: OpOverload) -> bool:
    return any(argument.name == "running_var" for argument in op._schema.arguments)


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
    is_linear_algebra = name.startswith("linalg_") and name != "linalg_vector_norm"
    return divides or is_linear_algebra or has(node, Trait.FALLIBLE)


def reads_storage(node: Node) -> bool:
    """A custom object may keep a tensor that it is given, and read it in any later call."""
    if is_opaque(node) and any(isinstance(fake(source), CustomObjArgument) for source in node.all_input_nodes):
        return True
    if packet(node) is aten._assert_tensor_metadata:
        return arguments(node)["stride"] is not None
    if isinstance(node.target, HigherOrderOperator):
        return any(reads_storage(inner) for body in subgraphs(node) for inner in walk(body.graph))
    return has(node, Trait.READS_STORAGE)


def changes_metadata(node: Node) -> bool:
    """An op such as `t_`, after which an earlier node's recorded shape no longer holds."""
    in_place_view = isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags
    return in_place_view and packet(node) is not aten.detach_


def depends_on_strides(node: Node) -> bool:
    """Random ops fill their result in memory order, and a custom kernel may assume anything."""
    return is_random(node) or is_opaque(node) or has(node, Trait.NEEDS_STRIDES) or node.target in _BIT_CASTS


def loses_precision_by_layout(node: Node) -> bool:
    return has(node, Trait.IMPRECISE_IN_CHANNELS_LAST)


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result is computed from the elements at the same position, after broadcasting."""
    if not isinstance(node.target, OpOverload):
        return False
    return torch.Tag.pointwise in node.target.tags or has(node, Trait.ELEMENTWISE)


def reads_only_metadata(reader: Node, value: Node) -> bool:
    """Whether `reader` takes nothing from `value` but its shape, dtype and layout."""
    if has(reader, Trait.READS_METADATA_OF_FIRST):
        return operand(reader) is value and nodes_in((reader.args, reader.kwargs)).count(value) == 1
    return has(reader, Trait.READS_METADATA_OF_SECOND) and operand(reader) is not value


def readers(node: Node) -> list[Node]:
    """The users that read the node's elements."""
    return [user for user in node.users if not reads_only_metadata(user, node)]


def aliased_inputs(node: Node) -> list[Node]:
    """The inputs whose storage the result may share."""
    if node.op != "call_function":
        return []
    if is_getitem(node):
        whole = operand(node)
        return [whole] if aliased_inputs(whole) or _results_may_share_storage(whole) else []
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
    if has(node, Trait.UNDECLARED_ALIAS):
        return _tensor_inputs(node)
    return _observed_aliases(node) if _is_composite(op) else []


def _results_may_share_storage(node: Node) -> bool:
    """The results of a plain op share storage only by way of its inputs. A region may return two views of a value."""
    if not is_opaque(node):
        return False
    bodies = subgraphs(node)
    return not bodies or any(_returns_shared_storage(body.graph) for body in bodies)


def _returns_shared_storage(graph: torch.fx.Graph) -> bool:
    reached = [value for result in nodes_in(results(graph)) for value in storage_of(result)]
    return len(set(reached)) < len(reached)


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
    return composite and not op_traits.has_trait(op_name(op), Trait.FRESH)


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
