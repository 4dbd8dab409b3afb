import logging.handlers

import pytest
import torch
from torch import nn

import frostfold
from tests.support import (
    Model,
    export,
    ops,
    optimized,
    parameter,
    randn,
)


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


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


def test_probing_autocast_logs_no_traceback(monkeypatch):
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.einsum("ab,cb", x, m.a(x))

    program = export(linear(body), randn(3, 8))
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [handler])
    frostfold.preview(program)
    assert not [record.getMessage() for record in handler.buffer if record.levelno >= logging.ERROR]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot save vmap")
def test_ops_under_vmap_stay_as_they_are():
    model = Model(
        lambda m, x: torch.vmap(lambda row: m.linear(row) * 2)(x) * m.k.exp(), linear=nn.Linear(3, 3), k=randn(3)
    )
    assert "exp" not in ops(optimized(model, randn(4, 3)))
