import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop

from tests.support import (
    Model,
    ops,
    optimized,
    randn,
)


@pytest.mark.parametrize("flag", [True, False])
def test_a_cond_on_a_constant_takes_its_branch(flag):
    model = Model(
        lambda m, x: torch.cond(m.flag, lambda t: m.a(t) * 2, lambda t: m.b(t) * 3, (x,)),
        flag=torch.tensor(flag),
        a=nn.Linear(3, 3),
        b=nn.Linear(3, 3),
    )
    report = optimized(model, randn(2, 3))
    assert (ops(report), report.after.weights) == ({"linear": 1}, 2)


def test_a_cond_on_state_stays():
    def body(m, x):
        m.flags.logical_not_()
        return torch.cond(m.flags[0], torch.sin, torch.cos, (x,))

    assert "cond" in ops(optimized(Model(body, flags=torch.tensor([True, False])), randn(3)))


def test_constants_leave_nested_branches():
    def body(m, x):
        def positive(t):
            return torch.cond(t[0] > 0, lambda u: u * m.a.exp(), lambda u: u + torch.arange(3), (t,))

        return torch.cond(x.sum() > 0, positive, lambda t: m.a.exp() * 2, (x,))

    calls = [(torch.tensor(values),) for values in ([1.0, 2, 3], [-1.0, 2, 3], [-1.0, -2, -3], [-4.0, -2, -3])]
    assert ops(optimized(Model(body, a=randn(3)), randn(3), calls=calls)).keys().isdisjoint({"exp", "arange"})


def test_invariants_leave_a_loop_and_carried_values_do_not():
    def body(m, x):
        return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin() * m.a.exp() + x), (m.start, m.a * 2))[1]

    report = optimized(Model(body, a=randn(3), start=torch.tensor(0)), randn(3))
    assert "exp" not in ops(report)
    assert "sin" in ops(report)


def test_invariants_leave_a_map():
    model = Model(lambda m, x: map_rows(lambda row, a: row * a.exp(), x, m.a), a=randn(3))
    assert "exp" not in ops(optimized(model, randn(2, 3)))


def test_cond_with_weights(check):
    model = Model(
        lambda m, x: torch.cond(x.sum() > 0, lambda t: t * m.a.exp(), lambda t: t - m.a.sin(), (x,)), a=randn(3)
    )
    report = check(model, torch.rand(3), calls=[(torch.rand(3) * sign,) for sign in (1, -1, 1)])
    assert ops(report).keys().isdisjoint({"exp", "sin"})


def test_constant_that_fails_in_a_branch_never_taken():
    def body(m, x):
        return torch.cond(x.sum() > 1e3, lambda x: x @ torch.linalg.inv(m.w), lambda x: x.sin(), (x,))

    optimized(Model(body, w=torch.zeros(8, 8)), randn(3, 8))
