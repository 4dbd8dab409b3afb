"""Long attention as two oneDNN products for each head, where that beats torch's own kernel."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from frostfold.graph.nodes import arguments, aten, dtype, fake, is_static, shape
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Replacement, Rule
from frostfold.targets.cpu.onednn import PLAIN, mkldnn
from frostfold.targets.tuning import Tuner

NAME = "cpu-attention"
_BY_HEAD, _FUSED = "by head", "fused"
# Below, the calls cost more than the products save. Above, one head's scores no longer fit in the cache.
_SCORES_PER_HEAD = range(192 * 192, 2048 * 2048)
_MOST_HEADS = 128


def _by_head(call: Callable[..., Any], inputs: list[Any], sizes: tuple[int, ...], scale: float) -> Any:
    """`call` either runs an op or adds it to a graph, so what is timed is what is built."""
    batch, heads, length, width = sizes
    queries, keys, values = inputs
    keys = call(aten.mul.Tensor, call(aten.contiguous.default, keys), scale)
    values = call(aten.transpose.int, call(aten.contiguous.default, values), 2, 3)
    results, peaks = [], []
    for sample in range(batch):
        of_sample = [call(aten.select.int, value, 0, sample) for value in (queries, keys, values)]
        for head in range(heads):
            query, key, value = (call(aten.select.int, value, 0, head) for value in of_sample)
            scores = call(mkldnn._linear_pointwise.default, query, key, None, *PLAIN)
            peaks.append(call(aten.amax.default, scores, [-1], True))
            results.append(
                call(mkldnn._linear_pointwise.default, call(aten.softmax.int, scores, -1), value, None, *PLAIN)
            )
    joined = call(aten.reshape.default, call(aten.cat.default, results, 1), [length, batch, heads, width])
    peak = call(aten.reshape.default, call(aten.cat.default, peaks, 1), [length, batch, heads, 1])
    # Where all of a query's scores are -inf, softmax gives NaN, and torch's attention gives zero.
    joined = call(aten.masked_fill.Scalar, joined, call(aten.isneginf.default, peak), 0.0)
    return call(aten.permute.default, joined, [1, 2, 0, 3])


def attention_rule(tuner: Tuner) -> Rule:
    def split_if_faster(g: Rewriter, node: Node) -> Replacement:
        given, sizes = arguments(node), shape(node)
        inputs = [given[name] for name in ("query", "key", "value")]
        keys = shape(inputs[1])
        if given["attn_mask"] is not None or given["is_causal"] or not torch.backends.mkldnn.is_available():
            return None
        if len(sizes) != 4 or not is_static((*sizes, *keys)) or dtype(node) != torch.float32 or not fake(node).is_cpu:
            return None
        if not all(value in g.sure_dtypes for value in inputs):  # torch's kernel takes any float, and oneDNN's does not
            return None
        if (shape(inputs[0]), shape(inputs[2]), keys[:2]) != (sizes, keys, sizes[:2]):
            return None
        if sizes[2] * keys[2] not in _SCORES_PER_HEAD or sizes[0] * sizes[1] > _MOST_HEADS:
            return None

        def set_up() -> dict[str, list[Callable[[], Any]]]:
            data = [
                torch.full(extent, 0.1).transpose(1, 2).contiguous().transpose(1, 2) for extent in (sizes, keys, keys)
            ]
            by_head = partial(_by_head, operator.call, data, sizes, 1.0)
            return {_FUSED: [partial(aten.scaled_dot_product_attention.default, *data)], _BY_HEAD: [by_head]}

        timings = tuner.measure(f"attention {sizes} {keys}", set_up)
        if timings is None or timings[_BY_HEAD] > 0.95 * timings[_FUSED]:
            return None
        result: Node = _by_head(
            g.call, inputs, sizes, 1 / math.sqrt(sizes[3]) if given["scale"] is None else given["scale"]
        )
        return result

    return Rule(NAME, frozenset({aten.scaled_dot_product_attention}), False, split_if_faster)
