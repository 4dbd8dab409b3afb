"""Programs as the passes see them, and their graphs as text."""

import torch
from torch.fx import Node

from frostfold.folding.evaluate import Evaluator
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.snapshots import kind_of
from frostfold.serialization.exported import from_exported
from tests.support import Model, export


def program_of(body, *inputs, dynamic=None, **members):
    return from_exported(export(Model(body, **members), *inputs, dynamic=dynamic)).copy()


def evaluator_of(program):
    return Evaluator(program.tensors, torch.device("cpu"))


def rewriter_of(program, journal=None, exact=False):
    return Rewriter(program, journal or Journal(), evaluator_of(program), byte_limit=1 << 20, exact=exact)


def text(program):
    """The ops in order, each with what it reads: `sin(x); mul(sin, w)`."""
    names = program.weights | dict.fromkeys(program.user_inputs, "x")

    def label(node: Node):
        return names.get(node) or ("body" if node.op == "get_attr" else kind_of(node))

    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return "; ".join(f"{kind_of(node)}({', '.join(map(label, node.all_input_nodes))})" for node in calls)
