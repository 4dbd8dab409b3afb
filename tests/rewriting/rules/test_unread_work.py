import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, export, optimized, randn, trained


def block(take, causal=False):
    def body(m, x):
        q, k, v = (layer(x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in m.qkv)
        x = m.norm(x + m.out(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)))
        return take(x + m.down(F.gelu(m.up(x)))) * 2

    qkv = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    return Model(
        body, qkv=qkv, out=nn.Linear(8, 8), norm=trained(nn.LayerNorm(8)), up=nn.Linear(8, 16), down=nn.Linear(16, 8)
    )


def rows_of_each_linear(model):
    graph = frostfold.optimize(export(model, randn(3, 6, 8))).program.graph
    return sorted(node.meta["val"].shape[1] for node in graph.nodes if node.target is torch.ops.aten.linear.default)


@pytest.mark.parametrize(
    ("take", "decomposed"), [(lambda y: y[:, 0], False), (lambda y: y[:, -1], True), (lambda y: y[:, -1:], False)]
)
def test_the_last_block_runs_on_one_token(take, decomposed):
    calls = [(randn(batch, length, 8),) for batch, length in ((1, 1), (2, 9))]
    report = optimized(
        block(take), randn(3, 6, 8), dynamic=[{0: Dim("b"), 1: Dim("n")}], calls=calls, decomposed=decomposed
    )
    assert report.rule_counts["unread-work"] > 5
    assert rows_of_each_linear(block(take)) == [1, 1, 1, 1, 6]


def test_a_causal_mask_stops_it_at_the_attention():
    model = block(lambda y: y[:, 1:5:2], causal=True)
    optimized(model, randn(3, 6, 8))
    assert rows_of_each_linear(model) == [2, 2, 2, 6]


@pytest.mark.parametrize(
    "take",
    [lambda y: y.softmax(1)[:, 0], lambda y: y.cumsum(1)[:, -1], lambda y: y[:, 0] + y.mean(1), lambda y: y[:, 1:]],
)
def test_rows_that_are_read_are_computed(take):
    assert "unread-work" not in optimized(block(take), randn(3, 6, 8)).rule_counts
