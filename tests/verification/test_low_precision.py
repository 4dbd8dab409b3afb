"""The verifier rounds the input of a marked layer as the engine may, on any processor."""

import pytest
import torch
from torch.nn import functional as F

from frostfold.common.options import Options
from frostfold.graph.input_rounding import LAYERS, mark_input, rounded_input
from frostfold.graph.quantized import Quantized, decoded, hadamard
from frostfold.serialization.sources import open_source
from frostfold.verification import low_precision
from frostfold.verification.check import check
from frostfold.verification.compare import relative_error
from tests.support import Model, export, randn


def call(op, *args, **kwargs):
    return op(*args, **kwargs)


@pytest.mark.parametrize("most_held", [0, 1 << 20])
@pytest.mark.parametrize(
    ("op", "sizes", "kernel"), [(F.linear, (5, 32), ()), (F.conv1d, (2, 32, 9), (3,)), (F.conv2d, (32, 4, 4), (1, 1))]
)
def test_the_error_is_that_of_the_rounded_input(monkeypatch, op, sizes, kernel, most_held):
    monkeypatch.setattr(low_precision, "_MOST_HELD", most_held)
    whole, scales = (randn(8, 32, *kernel) * 30).to(torch.int8), randn(8, 1, *(1 for _ in kernel))

    def weight(m):
        return decoded(call, Quantized(m.whole, m.scales, rotation=m.rotation), whole.shape)

    model, x = Model(lambda m, x: op(x, weight(m)), whole=whole, scales=scales, rotation=hadamard(16)), randn(sizes)
    x.select(-1 - len(kernel), 0).mul_(50)  # an outlier channel, so that the rotation matters
    original = open_source(export(model, x), Options())
    marked = original.copy()
    mark_input(next(node for node in marked.graph.nodes if node.target in LAYERS), torch.int8)
    rounded = rounded_input(x[None] if len(kernel) == 2 else x, torch.int8, kernel, 16).view_as(x)
    verdict = check(original, marked, inputs=[(x,)], budget=0.5)
    assert verdict.error == pytest.approx(relative_error(model(x), model(rounded)), rel=1e-3)
    assert verdict.error > 1e-4
