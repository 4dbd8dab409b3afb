"""The public names for writing a rule, a backend, a provider, a target or a number format."""

from frostfold.analysis.dtypes import Certainty
from frostfold.analysis.ops import named, with_trait
from frostfold.common.op_traits import OpTable, Trait
from frostfold.common.op_traits import register as register_op_traits
from frostfold.graph.nodes import arguments, aten, dtype, fake, has, is_static, is_tensor, operand, rank, shape
from frostfold.precision.costs import Rates
from frostfold.precision.format import Format, Specimen
from frostfold.precision.formats import register_format
from frostfold.rewriting import build
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import Layer, read_layer
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, Rule, rule
from frostfold.runtime.groups import Backend, register_backend
from frostfold.runtime.provider import Compiled, Provider, Region, register_provider
from frostfold.targets import register_target
from frostfold.targets.portable import Portable
from frostfold.targets.target import Target

__all__ = [
    "Backend",
    "Certainty",
    "Compiled",
    "Format",
    "Layer",
    "OpTable",
    "Portable",
    "Provider",
    "Rates",
    "Refusal",
    "Region",
    "Replacement",
    "Rewriter",
    "Rule",
    "Specimen",
    "Target",
    "Trait",
    "arguments",
    "aten",
    "build",
    "dtype",
    "fake",
    "has",
    "is_static",
    "is_tensor",
    "named",
    "operand",
    "rank",
    "read_affine",
    "read_layer",
    "register_backend",
    "register_format",
    "register_op_traits",
    "register_provider",
    "register_target",
    "rule",
    "run_to_fixed_point",
    "shape",
    "with_trait",
]
