import pytest
import torch
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, assert_close, ops, optimized, randn


def test_sizes_that_depend_on_data_stay_as_they_are():
    model = Model(
        lambda m, x: m.b((y := m.a(x) * 2)[y[:, 0] > 0]) * m.k.exp(), a=nn.Linear(3, 3), b=nn.Linear(3, 3), k=randn(3)
    )
    assert "exp" not in ops(optimized(model, randn(9, 3)))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda m, x: x @ m.w[m.alive].T, {"linear": 1}),
        (lambda m, x: x[:, m.alive[:4].nonzero()[:, 0]], {"index": 1}),
        (lambda m, x: x * m.w.masked_select(m.w > 0).sum(), {"mul": 1}),
        (lambda m, x: x[:, :1] + m.alive.long().unique(), {"slice": 1, "add": 1}),
        (lambda m, x: x * m.alive.sum().item(), {"mul": 1}),
        (lambda m, x: x * m.w.max().item(), {"mul": 1}),
    ],
)
@pytest.mark.parametrize("dynamic", [None, [{0: Dim("batch")}]])
def test_a_size_that_depends_on_constant_data_is_known(body, left, dynamic):
    model = Model(body, w=randn(6, 4), alive=torch.tensor([True, False, True, True, False, True]))
    assert ops(optimized(model, randn(2, 4), dynamic=dynamic)) == left


def test_a_size_that_depends_on_state_stays():
    def body(m, x):
        m.alive.logical_not_()
        return x * m.w[m.alive].sum()

    assert "index" in ops(optimized(Model(body, w=randn(3), alive=torch.tensor([True, False, True])), randn(2)))


def test_a_size_that_depends_on_replaceable_weights_stays():
    model, x = Model(lambda m, x: x * m.w[m.w > 0].sum(), w=torch.tensor([1.0, -2.0, 3.0])), randn(2)
    frozen = frostfold.freeze(model, (x,))
    frozen.refold({"w": torch.tensor([-1.0, 5.0, -3.0])})
    assert_close(frozen(x), x * 5)
