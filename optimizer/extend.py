"""All that it takes to write a rule or a backend. frostfold's own are written with the same."""

from frostfold.fusion.backends import Backend, register_backend
from frostfold.nodes import arguments, aten, dtype, operand, rank, shape
from frostfold.rewrite import build
from frostfold.rewrite.rewriter import Rewriter
from frostfold.rewrite.rule import Refusal, Replacement, Rule, rule
from frostfold.rules.affine import read_affine
from frostfold.rules.layers import read_layer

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
