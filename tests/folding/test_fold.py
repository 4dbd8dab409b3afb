"""What folds, beyond plain arithmetic on weights."""

import torch
from torch import nn
from torch.export import Dim

from tests.support import (
    Model,
    ops,
    parameter,
    randn,
)


def test_weight_norm(check):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    assert check(Model(lambda m, x: m.layer(x), layer=layer), randn(1, 4, 8)).after.weights == 2


def test_positions_and_mask_of_dynamic_length(check):
    def body(m, x):
        batch, length = x.shape[:2]
        return torch.ones(length, length).tril() @ (x + (0.1 * m.positions)[:length]) + (2 * m.token).expand(
            batch, 1, 4
        )

    model = Model(body, positions=parameter(16, 4), token=parameter(1, 1, 4))
    calls = [(randn(batch, length, 4),) for batch, length in ((2, 3), (3, 5), (8, 15), (1, 1))]
    report = check(model, randn(2, 5, 4), dynamic=[{0: Dim("batch", max=8), 1: Dim("length", max=15)}], calls=calls)
    assert {"positions", "token"} <= {source for value in report.folded for source in value.sources}


def test_constant_ops_with_several_results(check):
    def body(m, x):
        (low, high), (values, order) = (2 * m.weight).chunk(2), m.weight.sort()
        return x * low + high + values[:2] + order[:2]

    assert ops(check(Model(body, weight=parameter(4)), randn(2))).keys() <= {"mul", "add", "add_"}


def test_autocast_region(check):
    def body(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            product = m.left @ m.right
        return x @ product.float()

    assert check(Model(body, left=parameter(4, 4), right=parameter(4, 4)), randn(2, 4)).after.weights == 1
