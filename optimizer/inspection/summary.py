"""Summarises a program from its JSON."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from frostfold.files.container import Archive
from frostfold.inspection.flops import flops
from frostfold.inspection.listing import Listing
from frostfold.inspection.mutation import mutated
from frostfold.report.records import Cost, Inspection, Summary, Value


def summarize_archive(archive: Archive, listing: Listing) -> Inspection:
    places = {name: (payload.member, str(payload.meta)) for name, payload in archive.payloads.items()}
    module_names = (entry["fqn"] for entry in archive.document["graph_module"]["module_call_graph"])
    summary = _summarize(listing, archive.document["range_constraints"], places, module_names)
    version = archive.document.get("torch_version")
    return Inspection(**vars(summary), torch_version=version, provenance=archive.stored_provenance or None)


def summarize(module: Any, ranges: Any, places: Mapping[str, Hashable], module_names: Iterable[str]) -> Summary:
    """Weights that have the same entry in `places` are tied, and count once."""
    return _summarize(Listing(module), ranges, places, module_names)


def _summarize(listing: Listing, ranges: Any, places: Mapping[str, Hashable], module_names: Iterable[str]) -> Summary:
    inputs, outputs = listing.signature["input_specs"], listing.signature["output_specs"]
    first_readers = {edge: op for op in reversed(listing.ops) for edge in op.reads}
    # Of a tied weight's names, the one that the graph reads comes last, and wins.
    weights = sorted(listing.weights.values(), key=first_readers.__contains__)
    distinct = {places.get(edge.name, edge.name): edge for edge in weights}.values()
    owners = _owners(listing.weights, module_names)
    ops, work, stored = Counter[str](), Counter[str](), Counter[str]()
    for op in listing.ops:
        ops[op.module] += 1
        work[op.module] += flops(op)
    for edge in distinct:
        reader = first_readers.get(edge)
        stored[owners[edge.name] or (reader.module if reader else "")] += edge.bytes
    groups = (op.arguments.get("hints", {}).get("kind") for op in listing.ops if op.kind == "hints_wrapper")
    return Summary(
        inputs=[_input(listing, spec) for spec in inputs if spec.keys() & {"user_input", "constant_input"}],
        outputs=[listing.value(spec["user_output"]["arg"]) for spec in outputs if "user_output" in spec],
        ranges={name: [limits["min_val"], limits["max_val"]] for name, limits in ranges.items()},
        ops=len(listing.ops),
        ops_by_kind=dict(Counter(op.kind for op in listing.ops).most_common()),
        weights=len(distinct),
        weight_bytes=stored.total(),
        flops=work.total(),
        modules={name: Cost(ops[name], stored[name], work[name]) for name in (*ops, *sorted(stored))},
        mutated=mutated(listing),
        fusion_groups=dict(Counter(str(kind) for kind in groups if kind)),
    )


def _owners(weights: Iterable[str], module_names: Iterable[str]) -> dict[str, str]:
    """The module in each weight's name, even where a target has turned its dots into underscores."""
    flattened = {name.replace(".", "_"): name for name in module_names}

    def owner(weight: str) -> str:
        stems = (weight[:end] for end in reversed(range(len(weight))) if weight[end] == "_")
        return weight.rpartition(".")[0] or next((flattened[stem] for stem in stems if stem in flattened), "")

    return {weight: owner(weight) for weight in weights}


def _input(listing: Listing, spec: Any) -> Value:
    if "user_input" in spec:
        return listing.value(spec["user_input"]["arg"])
    return replace(listing.value(spec["constant_input"]["value"]), name=spec["constant_input"]["name"])
