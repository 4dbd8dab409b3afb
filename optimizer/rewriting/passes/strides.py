"""Corrects the strides that export records wrongly, since rewrites restore an output's layout from the record."""

from contextlib import suppress

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.effects import has_data_dependent_size
from frostfold.analysis.layouts import has_same_layout, hints_at_other_format
from frostfold.graph.fakes import BATCH_NORMS, CANNOT_INFER, reshapes_to_image
from frostfold.graph.nodes import fake, packet
from frostfold.graph.program import Program


def correct_strides(program: Program) -> None:
    """Export gives a batch norm the layout of a permuted input, and takes some reshapes for channels-last."""
    corrected: set[Node] = set()
    for node in program.graph.nodes if program.device == "cpu" else ():
        is_suspect = packet(node) in BATCH_NORMS or reshapes_to_image(node.target, fake(node))
        if not is_suspect and corrected.isdisjoint(node.all_input_nodes):
            continue
        if node.op != "call_function" or ops.is_opaque(node) or ops.changes_metadata(node) or ops.is_check(node):
            continue
        with suppress(*CANNOT_INFER):
            value = (
                fake(node)
                if has_data_dependent_size(node)
                else program.fakes.infer(node.target, node.args, node.kwargs)
            )
            if not has_same_layout(value, fake(node)) or hints_at_other_format(value, fake(node)):
                node.meta["val"] = value
                corrected.add(node)
