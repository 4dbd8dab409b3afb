"""Which weights and inputs a program writes, from its JSON and the traits of its ops.

`analysis.effects` answers the same question from the same traits, and can also read the schemas of custom ops.
"""

from frostfold.common.op_traits import Trait, has_trait, written_arguments
from frostfold.inspection.listing import Edge, Listing, Op, edges_in
from frostfold.inspection.spellings import is_in_place

_NAMESPACES_OF_TORCH = ("aten", "prims", "higher_order", "mkldnn", "onednn")
_WRITTEN_BACK = {
    "buffer_mutation": "buffer_name",
    "parameter_mutation": "parameter_name",
    "user_input_mutation": "user_input_name",
}


def mutated(listing: Listing, *, distrust_custom_ops: bool = False) -> list[str]:
    """A file does not say whether a custom op writes, so with `distrust_custom_ops` all that it is given counts."""
    outputs = listing.signature["output_specs"]
    names = [spec[kind][key] for spec in outputs for kind, key in _WRITTEN_BACK.items() if kind in spec]
    seen: set[Edge] = set()
    pending = [edge for op in reversed(listing.ops) for edge in reversed(_written(op))]
    if distrust_custom_ops:
        pending += [edge for op in listing.ops if _is_custom(op) for edge in op.tensors]
    while pending:
        edge = pending.pop()
        if edge in seen:
            continue
        seen.add(edge)
        if edge.maker:
            pending += _aliased(edge.maker, edge)
        elif edge.outer:
            pending.append(edge.outer)
        else:
            names.append(edge.name)
    return list(dict.fromkeys(names))


def _is_custom(op: Op) -> bool:
    return op.target.startswith("torch.ops.") and op.target.split(".")[2] not in _NAMESPACES_OF_TORCH


def _written(op: Op) -> list[Edge]:
    names = [*written_arguments(op.name, op.arguments), *op.outs]
    if is_in_place(op.kind) and not has_trait(op.name, Trait.WRITES_NOTHING):
        names += list(op.arguments)[:1]
    return list(edges_in([op.arguments.get(name) for name in names]))


def _aliased(op: Op, result: Edge) -> list[Edge]:
    """The values whose storage one result of an op may share."""
    if result.inner:
        return result.inner
    if op.outs:
        return list(edges_in([op.arguments[name] for name in op.outs]))
    if has_trait(op.name, Trait.UNDECLARED_ALIAS) or (op.kind == "einsum" and len(op.tensors) == 1):
        return op.tensors
    may_view = any(has_trait(op.name, trait) for trait in (Trait.VIEW, Trait.RESHAPE, Trait.MAY_VIEW))
    if (may_view or is_in_place(op.kind)) and not _copies(op, result):
        return op.tensors[:1]
    return []


def _copies(op: Op, result: Edge) -> bool:
    is_cast = has_trait(op.name, Trait.CAST) and result.meta["dtype"] != op.tensors[0].meta["dtype"]
    return is_cast or bool(op.arguments.get("copy"))
