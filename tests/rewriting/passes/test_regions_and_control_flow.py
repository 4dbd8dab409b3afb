import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop

from tests.support import Model, ops, optimized, parameter, randn


def test_weight_casts_inside_autocast_fold_exactly():
    def body(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            hidden = m.first(x).relu()
            with torch.autocast("cpu", enabled=False):
                hidden = hidden.float() @ m.precise
            return m.second(hidden).softmax(-1)

    model = Model(body, first=nn.Linear(8, 8), second=nn.Linear(8, 8), precise=parameter(8, 8))
    report = optimized(model, randn(3, 8), exact=True, tolerance=0)
    assert "wrap_with_autocast" not in ops(report)
    assert [value.dtype for value in report.folded] == ["bfloat16"] * 4


def test_an_op_whose_casts_are_hidden_stays_under_autocast():
    def body(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return m.linear(torch.einsum("ij,kj->ik", x, x))

    report = optimized(Model(body, linear=nn.Linear(3, 3)), randn(3, 8), tolerance=0)
    assert (ops(report)["wrap_with_autocast"], len(report.folded)) == (1, 2)


def test_constants_inside_no_grad_fold():
    def body(m, x):
        with torch.no_grad():
            shift = x * m.weight.double().exp().float()
        return x + shift

    assert ops(optimized(Model(body, weight=parameter(3)), randn(3))) == {"mul": 1, "add": 1}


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


def test_sizes_that_depend_on_data_stay_as_they_are():
    model = Model(
        lambda m, x: m.b((y := m.a(x) * 2)[y[:, 0] > 0]) * m.k.exp(), a=nn.Linear(3, 3), b=nn.Linear(3, 3), k=randn(3)
    )
    assert "exp" not in ops(optimized(model, randn(9, 3)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot save vmap")
def test_ops_under_vmap_stay_as_they_are():
    model = Model(
        lambda m, x: torch.vmap(lambda row: m.linear(row) * 2)(x) * m.k.exp(), linear=nn.Linear(3, 3), k=randn(3)
    )
    assert "exp" not in ops(optimized(model, randn(4, 3)))
