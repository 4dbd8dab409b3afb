"""A batch norm that no layer has taken becomes one scale and one shift."""

import torch
from torch.fx import Node

from frostfold.analysis.dtypes import is_checked_later
from frostfold.analysis.effects import is_kept
from frostfold.graph.nodes import aten, dtype, is_static, packet, rank, shape
from frostfold.report.advice import CAST_THE_INPUT, NO_GAIN
from frostfold.rewriting import build
from frostfold.rewriting.matchers.affine import read_affine
from frostfold.rewriting.matchers.layers import LAYERS
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule
from frostfold.rewriting.rules.binary_folding import fold_into_preceding
from frostfold.rewriting.rules.views import behind_views

# The shift may cancel most of the scaled input, and the rounding of both is then left in the result.
_LARGEST_SHIFT = 1e3


@rule("batch-norm-to-affine", (aten.batch_norm,), exact=False)
def batch_norm_to_affine(g: Rewriter, node: Node) -> Replacement:
    """(x - mean) / sqrt(var + eps) * weight + bias = x * scale + shift"""
    affine = read_affine(g, node)
    # Whoever turns off the folding of batch norms means to keep them.
    if affine is None or not is_static(shape(node)[1:2]) or fold_into_preceding.name in g.journal.skipped:
        return None
    source, _ = behind_views(g, affine.input)
    if packet(source) in LAYERS and any(map(is_kept, (source, *source.all_input_nodes[1:]))):
        raise Refusal("--keep matches the layer that would take it", "Narrow or drop that --keep.")
    if dtype(node).itemsize < 4:
        raise Refusal("in half precision, a scale and shift would need a cast up and down to be as precise", NO_GAIN)
    # Batch norm raises on most dtypes, where a product would promote them.
    is_sure = affine.input in g.sure_dtypes
    if not is_sure and not is_checked_later(node):
        raise Refusal("a scale and shift would treat an input of another dtype differently", CAST_THE_INPUT)

    channels = shape(node)[1]
    scale, shift = affine.vectors(g, channels)
    assert scale is not None and shift is not None
    cure = "Look for a variance near zero in its statistics."
    g.require_within(scale, torch.finfo(dtype(node)).max, "its scale is not finite", cure)
    g.require_within(shift, _LARGEST_SHIFT, "its shift is so large that applying it last would lose precision", cure)
    sizes = (channels, *[1] * (rank(node) - 2))
    scaled = g.call(aten.mul.Tensor, affine.input, build.reshape(g, scale, sizes))
    result = g.call(aten.add.Tensor, scaled, build.reshape(g, shift, sizes))
    return result if is_sure else g.call(aten.type_as.default, result, affine.input)


RULES = (batch_norm_to_affine,)
