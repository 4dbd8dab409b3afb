"""Which weights and inputs a program writes, as far as its JSON tells. Rewrites ask `analysis.effects` instead."""

from frostfold.inspection.listing import Edge, Listing, Op, edges_in
from frostfold.inspection.spellings import family, is_in_place

_VIEWS = frozenset(
    "alias as_strided chunk contiguous detach diagonal expand expand_as flatten imag movedim mT narrow numpy_T permute "
    "real reshape reshape_as select slice split split_with_sizes squeeze swapaxes t tensor_split to transpose type_as "
    "unbind unflatten unfold unsqueeze view view_as view_as_complex view_as_real".split()
)
_WRITTEN_BACK = {
    "buffer_mutation": "buffer_name",
    "parameter_mutation": "parameter_name",
    "user_input_mutation": "user_input_name",
}


def mutated(listing: Listing) -> list[str]:
    outputs = listing.signature["output_specs"]
    names = [spec[kind][key] for spec in outputs for kind, key in _WRITTEN_BACK.items() if kind in spec]
    bases: dict[Edge, Edge] = {}
    for op in listing.ops:
        names += [base.name for edge in _written(op) if (base := _base(edge, bases)).maker is None]
        if op.tensors and (op.kind in _VIEWS or is_in_place(op.kind)):
            bases |= {edge: _base(op.tensors[0], bases) for edge in op.makes if not _copies(op, edge)}
    return list(dict.fromkeys(names))


def _written(op: Op) -> list[Edge]:
    given = op.arguments
    if is_in_place(op.kind) and op.kind not in ("detach_", "requires_grad_"):
        return list(edges_in(next(iter(given.values()), None)))
    if family(op.kind) in ("batch_norm", "instance_norm") and (given.get("training") or given.get("use_input_stats")):
        return list(edges_in([given.get("running_mean"), given.get("running_var")]))
    return list(edges_in(given.get("out")))


def _base(edge: Edge, bases: dict[Edge, Edge]) -> Edge:
    return _base(edge.outer, bases) if edge.outer else bases.get(edge, edge)


def _copies(op: Op, result: Edge) -> bool:
    is_cast = op.kind in ("to", "type_as") and result.meta["dtype"] != op.tensors[0].meta["dtype"]
    return is_cast or bool(op.arguments.get("copy"))
