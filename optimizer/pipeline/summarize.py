"""Turns programs and splits into the records of a report."""

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Reason
from frostfold.folding.fold import Folded
from frostfold.folding.partition import Split
from frostfold.graph import marks
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import (
    aten,
    byte_size,
    dtype,
    fake,
    is_getitem,
    is_tensor,
    module_path,
    packet,
    results,
    shape,
    source_line,
    symbols,
    walk,
)
from frostfold.graph.program import Program
from frostfold.graph.tensors import tie_key
from frostfold.inspection.summary import summarize
from frostfold.report.advice import REASONS
from frostfold.report.records import FoldedValue, Step, Summary, Unfolded
from frostfold.rewriting.snapshots import kind_of, shape_of
from frostfold.serialization import serde


def summary_of(program: Program) -> Summary:
    names = program.weights
    places = {names[node]: tie_key(tensor) for node, tensor in program.tensors.items()}
    graph = program.encoded_graph or serde.encode_graph(program)
    return summarize(graph, serde.encode_ranges(program), places, program.interface.module_names)


def folded_values(folded: Folded) -> list[FoldedValue]:
    names, values = folded.program.weights, []
    stored = folded.sources | dict(
        zip(results(folded.constant_graph), map(names.__getitem__, folded.folded_weights), strict=True)
    )
    for weight, producers in zip(folded.folded_weights, folded.producers_of_each(), strict=True):
        positions = {node: position for position, node in enumerate(producers)}
        is_whole = {
            node: node.op != "placeholder" and all(map(positions.__contains__, node.all_input_nodes))
            for node in producers
        }
        steps = [
            Step(kind_of(node), shape_of(node), tuple(map(positions.__getitem__, node.all_input_nodes)), "op")
            if is_whole[node]
            else Step(stored[node], shape_of(node), (), "weight")
            for node in producers
        ]
        values.append(
            FoldedValue(
                name=names[weight],
                module=module_path(producers[-1]),
                dtype=str(dtype(weight)).removeprefix("torch."),
                shape=list(shape(weight)),
                bytes=byte_size(weight),
                sources=[step.label for step in steps if step.role == "weight"],
                ops=[kind_of(node) for node in producers if is_whole[node] and not is_getitem(node)],
                recipe=steps,
            )
        )
    return values


def cure_for(node: Node, reason: Reason, dimensions: Dimensions) -> str:
    if reason is Reason.SYMBOLIC:
        return dimensions.how_to_pin(symbols([fake(each) for each in (node, *node.all_input_nodes)]))
    return REASONS[reason][1]


def unfolded_nodes(split: Split, dimensions: Dimensions) -> list[Unfolded]:
    """Only the first node of each chain: the rest follow from it."""

    def is_first(node: Node, reason: Reason) -> bool:
        earlier = (source for source in node.all_input_nodes if is_tensor(source) and source.op != "placeholder")
        return reason not in map(split.reasons.get, earlier)

    lowered = {node for node in split.reasons if marks.LOW_PRECISION.is_on(node)}
    return [
        Unfolded(
            node.name,
            kind_of(node),
            module_path(node),
            source_line(node),
            reason.value,
            cure_for(node, reason, dimensions),
        )
        for node, reason in split.reasons.items()
        if node.op == "call_function" and not node._erased and is_tensor(node) and reason is not Reason.INPUT
        if is_first(node, reason) and not (reason is Reason.QUANTIZED and lowered.issuperset(node.users))
    ]


def warnings_about(program: Program) -> list[str]:
    def is_training(node: Node) -> bool:
        drops = packet(node) in (*ops.DROPOUTS, aten.native_dropout) and ops.is_random(node)
        return drops or bool(ops.updates_statistics(node)) or "batch_norm_legit_functional" in str(node.target)

    if any(map(is_training, walk(program.graph))):
        return [
            "The model was exported in training mode, so its dropout and batch norm stay as they are. "
            "Call .eval() before exporting to let them fold."
        ]
    return []
