"""All that it takes to write a rule or a backend. frostfold's own are written with the same."""

from frostfold.graph.nodes import arguments, aten, dtype, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, Rule, rule
from frostfold.runtime.groups import Backend, register_backend

__all__ = [
    "Backend",
    "Refusal",
    "Replacement",
    "Rewriter",
    "Rule",
    "arguments",
    "aten",
    "build",
    "dtype",
    "operand",
    "rank",
    "read_affine",
    "read_layer",
    "register_backend",
    "rule",
    "shape",
]
