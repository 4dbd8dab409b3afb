"""The rewriter and its driver, on rules that are made for the purpose."""

import pytest
import torch

from frostfold.extend import Refusal, aten, operand, rule
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.journal import LEFT_OUT, Journal
from tests.rewriting.graphs import program_of, rewriter_of, text
from tests.support import randn


def turning(old, new, exact=True):
    return rule(f"{old.__name__}-to-{new.__name__}", [old], exact=exact)(
        lambda g, node: g.call(new.default, operand(node))
    )


def run(rules, body=lambda m, x: x.sin().sin().exp(), **options):
    rewriter = rewriter_of(program_of(body, randn(3)), **options)
    run_to_fixed_point(rewriter, rules)
    return text(rewriter.program), rewriter.journal


def reasons(journal):
    return [refusal.detail for refusal in journal.refusals()]


def test_rules_feed_each_other_until_none_applies():
    graph, journal = run([turning(aten.cos, aten.tanh), turning(aten.sin, aten.cos)])
    assert graph == "tanh(x); tanh(tanh); exp(tanh)"
    assert [entry.removed for entry in journal.applied] == [[entry.node] for entry in journal.applied]
    assert len(journal.applied) == 4


def test_rules_that_undo_each_other_are_named():
    with pytest.raises(AssertionError, match="undo each other: cos-to-sin, sin-to-cos"):
        run([turning(aten.sin, aten.cos), turning(aten.cos, aten.sin)])


def test_what_a_refused_rule_built_is_dropped():
    @rule("hesitant", [aten.exp], exact=True)
    def hesitant(g, node):
        g.call(aten.cos.default, g.call(aten.neg.default, operand(node)))
        raise Refusal("it is Monday", "Wait.")

    graph, journal = run([hesitant])
    assert graph == "sin(x); sin(sin); exp(sin)"
    assert [(refusal.detail, refusal.cure) for refusal in journal.refusals()] == [("it is Monday", "Wait.")]


def test_a_refusal_goes_with_its_cause():
    @rule("picky", [aten.exp], exact=True)
    def picky(g, node):
        if g.op(operand(node)) is aten.sin:
            raise Refusal("it follows a sine")

    @rule("late", [aten.exp], exact=True)
    def late(g, node):
        source = operand(node)
        return {source: g.call(aten.cos.default, operand(source))} if g.op(source) is aten.sin else None

    assert reasons(run([picky])[1]) == ["it follows a sine"]
    assert reasons(run([picky, late])[1]) == []


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (lambda g, node: g.call(aten.sum.default, operand(node)), "another shape"),
        (lambda g, node: g.call(aten._to_copy.default, operand(node), dtype=torch.float64), "another shape or dtype"),
        (lambda g, node: g.program.user_inputs[0], "its own storage"),
        (lambda g, node: g.call(aten.mm.default, operand(node), operand(node)), "cannot infer"),
    ],
)
def test_a_replacement_that_breaks_the_contract_is_refused(replace, reason):
    graph, journal = run([rule("careless", [aten.exp], exact=True)(replace)])
    assert graph == "sin(x); sin(sin); exp(sin)"
    assert reason in reasons(journal)[0]


def test_a_written_value_is_not_shown_to_a_rule():
    graph, _ = run([turning(aten.sin, aten.cos)], lambda m, x: x.sin().add_(1) * x.exp().sin())
    assert graph == "sin(x); add_(sin); exp(x); cos(exp); mul(add_, cos)"


def test_exact_leaves_out_a_rule_that_rounds():
    assert run([turning(aten.sin, aten.cos, exact=False)], exact=True)[0] == "sin(x); sin(sin); exp(sin)"


@pytest.mark.parametrize(
    ("journal", "graph", "refused"),
    [
        ({"skipped": ["sin-to-cos"]}, "sin(x); sin(sin); exp(sin)", []),
        ({"limit": 1}, "cos(x); sin(cos); exp(sin)", []),
        ({"left_out": [("sin-to-cos", "sin")]}, "sin(x); cos(sin); exp(cos)", [LEFT_OUT]),
    ],
)
def test_the_journal_decides_which_rewrites_happen(journal, graph, refused):
    result, journal = run([turning(aten.sin, aten.cos)], journal=Journal(**journal))
    assert (result, reasons(journal)) == (graph, refused)
