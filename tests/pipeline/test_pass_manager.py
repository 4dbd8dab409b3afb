import pytest
import torch
from torch import nn

import frostfold
from frostfold.common.options import Options
from frostfold.graph.nodes import aten
from frostfold.pipeline.graph_text import graph_text
from frostfold.pipeline.pass_manager import Pass, Repeat, run_passes
from frostfold.pipeline.planning import Planner
from frostfold.rewriting.journal import Journal
from frostfold.serialization.exported import from_exported
from tests.support import Model, batch_norm, conv, cube, export, randn


@pytest.fixture(scope="module")
def original():
    return from_exported(export(Model(lambda m, x: (x * m.w).sin().cos(), w=randn(3)), randn(2, 3)))


@pytest.fixture
def compilation(original):
    return Planner(original, Options(check_graph=True)).start(Journal())


def named(c, name):
    return next(node for node in c.program.graph.nodes if node.name == name)


def test_a_repeat_ends_when_its_condition_changes_nothing(compilation):
    order, changes = [], iter([True, True, False])
    body = Pass("body", lambda c: order.append("body"))
    condition = Pass("condition", lambda c: order.append("condition") or next(changes))
    assert run_passes([Repeat((body,), (condition,))], compilation)
    assert (order, compilation.changed_by) == (["body", "condition"] * 3, {"condition"})


@pytest.mark.parametrize(
    ("changes", "uses_rewriter", "is_kept"), [(False, False, True), (True, True, True), (True, False, False)]
)
def test_only_a_change_behind_the_rewriter_discards_it(compilation, changes, uses_rewriter, is_kept):
    rewriter = compilation.rewriter
    run_passes([Pass("any", lambda c: changes, uses_rewriter)], compilation)
    assert (compilation.rewriter is rewriter) == is_kept


def test_a_crash_names_its_pass(compilation):
    with pytest.raises(ZeroDivisionError) as caught:
        run_passes([Pass("divide", lambda c: 1 / 0)], compilation)
    assert "'divide'" in caught.value.__notes__[0]


def read_an_erased_node(c):
    cos, sin = named(c, "cos"), named(c, "sin")
    cos.args = (named(c, "mul"),)
    c.program.graph.erase_node(sin)
    cos.args = (sin,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (read_an_erased_node, "cos reads sin, which is not in its graph"),
        (lambda c: named(c, "sin").update_arg(0, named(c, "cos")), "depends on its own result"),
        (lambda c: named(c, "sin").meta.clear(), "sin has no recorded value"),
        (lambda c: c.program.inputs.popitem(), "disagree about the input inputs_0"),
        (lambda c: setattr(c.program, "outputs", []), "1 results, and its signature 0"),
        (lambda c: c.program.tensors.update({named(c, "b_w"): randn(4)}), "tensor of b_w"),
        (lambda c: setattr(named(c, "sin"), "target", aten.sum.default), "shape or dtype of sin"),
    ],
)
def test_a_malformed_graph_is_blamed_on_its_pass(compilation, damage, message):
    with pytest.raises(frostfold.VerificationFailed, match=f"after the pass 'damage'.*{message}"):
        run_passes([Pass("harmless", lambda c: None), Pass("damage", damage)], compilation)


def test_a_graph_is_printed_with_each_node_after_its_inputs(compilation):
    named(compilation, "mul").prepend(named(compilation, "cos"))
    assert graph_text(compilation.program).splitlines() == [
        "b_w: float32[3] = weight w",
        "inputs_0: float32[2, 3] = input",
        "mul: float32[2, 3] = aten.mul.Tensor(inputs_0, b_w)",
        "sin: float32[2, 3] = aten.sin.default(mul)",
        "cos: float32[2, 3] = aten.cos.default(sin)",
        "return cos",
    ]


@pytest.mark.parametrize("options", [{"fuse": "mine=add,tanh"}, {"target": "cpu"}, {"precision": "bf16"}])
def test_every_pass_leaves_a_sound_graph_and_watching_changes_nothing(onednn_wins, capsys, options):
    def body(m, x):
        y = m.drop(m.norm(m.conv(x))).relu_()
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)).tanh() + m.calls.add_(1)

    program = export(Model(body, conv=conv(), norm=batch_norm(), drop=nn.Dropout(), calls=torch.zeros(())), cube())
    printed = []
    watched = frostfold.preview(program, check_graph=True, print_after="*", printer=printed.append, **options)
    assert watched == frostfold.preview(program, **options)
    graphs = {text.partition("\n")[0].removeprefix("# after "): text for text in printed}
    assert ("batch_norm" in graphs["keep"], "aten.batch_norm" in graphs["apply-rules"]) == (True, False)
    assert "    sin: float32[2, 4, 4, 4] = aten.sin" in graphs["fold"]
    assert capsys.readouterr() == ("", "")
