import re

import torch
from torch import nn

import frostfold
from frostfold.analysis.constants import Reason
from frostfold.report.advice import REASONS
from tests.support import Model, batch_norm, conv, cube, export, randn


def ask(model, x, name, dynamic=None, decomposed=False, **options):
    return frostfold.why(export(model, x, dynamic=dynamic, decomposed=decomposed), name, **options).findings


def ops(finding):
    return [link.op for link in finding.trace]


def test_every_reason_has_advice():
    assert set(REASONS) == set(Reason)


def test_a_node_is_traced_to_the_input():
    (finding,) = ask(Model(lambda m, x: (x.sin() + m.w).exp(), w=randn(3)), randn(3), "exp")
    assert (finding.fate, ops(finding)) == ("stays", ["exp", "add", "sin", "input"])


def test_a_node_is_traced_to_the_write():
    class Counting(nn.Module):
        def forward(self, x):
            scale = self.steps.exp()
            self.steps.add_(1)
            return x * scale

    model = Counting()
    model.register_buffer("steps", randn(3))
    (finding,) = ask(model, randn(3), "mul")
    assert ops(finding) == ["mul", "exp", "weight", "add_"]
    assert re.fullmatch(r"test_why.py:\d+: self.steps.add_\(1\)", finding.trace[-1].source)
    assert ops(ask(model, randn(3), "exp", decomposed=True)[0]) == ["exp", "weight", "add"]


def test_a_limit_names_its_flag():
    outer = Model(lambda m, x: x + torch.outer(m.w, m.w), w=randn(64))
    assert "--max-growth" in ask(outer, randn(64), "outer", max_growth=0)[0].cure
    assert ask(outer, randn(64), "outer")[0].reason == "it becomes part of w_folded"
    assert ask(outer, randn(64), "w_folded")[0].fate == "folds"
    assert "--keep" in ask(outer, randn(64), "outer", keep="w")[0].cure
    counting = Model(lambda m, x: x + torch.arange(x.shape[0]))
    (finding,) = ask(counting, randn(3), "arange", dynamic=[{0: torch.export.Dim.AUTO}])
    assert ("--pin" in finding.cure, ops(finding)[-1]) == (True, "input")


def test_a_module_gets_the_fate_of_each_part():
    findings = ask(Model(lambda m, x: m.norm(m.conv(x)), conv=conv(), norm=batch_norm()), cube(), "conv")
    assert [(ops(finding), finding.fate) for finding in findings] == [
        (["weight"], "folds"),
        (["weight"], "folds"),
        (["conv2d", "batch_norm"], "rewritten"),
    ]


def test_a_refusal_is_given_even_after_an_earlier_rewrite():
    def body(m, x):
        y = m.linear(x)
        return m.norm(y) + y.sin()

    (*_, finding) = ask(
        Model(body, linear=nn.Linear(4, 4), norm=batch_norm(dims=1)), randn(2, 4), "norm", decomposed=True
    )
    assert "fold-affine is refused" in finding.reason


def test_a_name_that_a_branch_reuses_is_not_confused():
    def body(m, x):
        return x.sin() + torch.cond(m.flag, lambda w: w.sin(), lambda w: w.cos(), (m.w,))

    findings = ask(Model(body, flag=torch.tensor(True), w=randn(3)), randn(3), "sin")
    assert [(finding.trace[0].node, finding.fate) for finding in findings] == [("sin", "stays"), ("sin", "folds")]
