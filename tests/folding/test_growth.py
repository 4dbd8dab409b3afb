"""Folds that would make the weights larger."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

from tests.support import (
    Model,
    randn,
)


def test_a_tiled_row_is_not_stored(check):
    report = check(Model(lambda m, x: x + m.row.repeat(1024, 256), row=randn(1, 4)), randn(1024, 1024))
    assert report.after.weight_bytes == 16


def test_a_tied_embedding_is_not_stored_twice(check):
    model = Model(lambda m, ids: m.words(ids).tanh() @ (0.25 * m.words.weight).t(), words=nn.Embedding(8192, 64))
    report = check(model, torch.randint(64, (5,)))
    assert report.after.weight_bytes <= report.before.weight_bytes + 4 * 8192


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda q, scale: q.to(torch.float32) * scale,
        lambda q, scale: q * scale,
        lambda q, scale: (q.to(torch.int32) - 3) * scale,
        lambda q, scale: ((q >> 4) & 15).float() * scale,
    ],
)
def test_int8_weights_stay_int8(check, dequantize):
    stored = torch.randint(-127, 127, (32, 32), dtype=torch.int8)
    report = check(
        Model(lambda m, x: F.linear(x, dequantize(m.q, m.scale)), q=stored, scale=torch.rand(32, 1) / 100), randn(2, 32)
    )
    assert report.after.weight_bytes == report.before.weight_bytes


def test_quantization_folds_and_dequantization_stays(check):
    quantized, settings = torch.ops.quantized_decomposed, (0.03, 0, -128, 127, torch.int8)

    def body(m, x):
        return F.linear(
            x, quantized.dequantize_per_tensor(quantized.quantize_per_tensor(m.weight, *settings), *settings)
        )

    assert check(Model(body, weight=randn(32, 32)), randn(2, 32)).after.weight_bytes == 32 * (32 + 4)
