"""At a dynamic size of one, a slice or a squeeze may give another shape than the export recorded."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, optimized, randn

LENGTH, BATCH = [{1: Dim.DYNAMIC}], [{0: Dim("batch", min=1)}]


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: torch.ones_like(m.a(x)[:, :2]).sum(1) + x[:, 0],
        lambda m, x: x[:, :2].expand(2, 2, 8).sum(1),
        lambda m, x: x[:, -2:].flatten(1).unsqueeze(1) * 2,
        lambda m, x: m.a(x).unflatten(-1, (2, 4))[:, -2:-1] * 2,
    ],
    ids=["static-constructor", "no-op", "merge-views", "unread-work"],
)
def test_slice_is_shorter_than_recorded(body):
    optimized(linear(body), randn(2, 5, 8), dynamic=LENGTH, calls=[(randn(2, 1, 8),)])


@pytest.mark.parametrize(
    "body",
    [lambda m, x: x.squeeze(0).unsqueeze(-1).unsqueeze(-1) * 2, lambda m, x: m.a(y := x.squeeze(0)) * m.b(y)],
    ids=["merge-views", "merge-siblings"],
)
def test_rank_after_a_dynamic_squeeze(body):
    optimized(linear(body, b=nn.Linear(8, 8)), randn(3, 8), dynamic=BATCH, calls=[(randn(1, 8),)])


def test_squeeze_of_a_size_pinned_to_one():
    model = linear(lambda m, x: m.a(x).squeeze(0) * 2)
    with pytest.raises(frostfold.UnusableInput, match="another shape"):
        optimized(model, randn(3, 8), dynamic=BATCH, pin={"inputs_0.0": 1})
