import itertools
import types

import pytest
import torch

import frostfold
from frostfold.extend import aten, operand, rule
from frostfold.pipeline import bisection, sinks
from tests.support import Model, assert_close, export, randn

OPS = ("sin", "cos", "tanh", "atan", "sinh", "cosh", "erf")


def chain(*ops):
    def body(m, x):
        return torch.stack([getattr(x + shift, op)() for shift, op in enumerate(ops, 1)])

    return Model(body)


def wrong(op):
    """A rule that makes this op a tenth too large."""

    @rule(f"wrong-{op}", [getattr(aten, op)], exact=False)
    def enlarge(g, node):
        is_done = all(g.op(user) is aten.mul for user in node.users)
        return None if is_done else g.call(aten.mul.Tensor, g.call(node.target, operand(node)), 1.1)

    return enlarge


@rule("right", [aten.exp], exact=False)
def exp_as_power(g, node):
    return g.call(aten.pow.Scalar, torch.e, operand(node))


def repaired(*ops, **options):
    model, x = chain(*ops), randn(4) / 4
    rules = [exp_as_power, *(wrong(op) for op in dict.fromkeys(ops) if op != "exp")]
    result = frostfold.optimize(export(model, x), rules=rules, **options)
    assert_close(result.program.module()(x), model(x))
    return result.report


def test_the_warning_names_the_rewrite_and_the_size_of_its_error():
    report = repaired("exp", "sin", "exp")
    (warning,) = report.warnings
    assert warning.startswith("Left out wrong-sin at sin (")
    assert 1e-3 < float(warning.partition("off by ")[2].split()[0]) < 1
    assert report.rule_counts == {"right": 2}


def test_a_rule_that_is_to_blame_twice_is_left_out_everywhere(tmp_path):
    report = repaired("exp", *["sin"] * 8, output=tmp_path / "out.pt2")
    assert ["twice" in warning for warning in report.warnings] == [False, True]
    assert report.rule_counts == {"right": 1}
    known = frostfold.inspect(tmp_path / "out.pt2").provenance["rules"]
    assert ("right" in known, "wrong-sin" in known) == (True, False)


def test_six_repairs_are_made_and_no_seventh(tmp_path):
    assert len(repaired(*OPS[:6]).warnings) == 6
    with pytest.raises(frostfold.VerificationFailed, match="nothing was written: output 0 is off by"):
        repaired(*OPS, output=tmp_path / "out.pt2")
    assert list(tmp_path.iterdir()) == []


def test_a_search_that_runs_out_of_time_leaves_out_the_rules_still_under_suspicion(monkeypatch):
    readings = itertools.count(step=61)
    monkeypatch.setattr(bisection, "time", types.SimpleNamespace(perf_counter=lambda: next(readings)))
    report = repaired("exp", "exp", "sin", "cos", "sin")
    (warning,) = report.warnings
    assert warning.startswith("Left out wrong-cos, wrong-sin everywhere")
    assert ("60 seconds" in warning, "off by" in warning) == (True, True)
    assert report.rule_counts == {"right": 2}
    assert next(readings) == 2 * 61  # one trial


def test_no_rewrite_is_blamed_for_a_fault_in_the_written_file(tmp_path, monkeypatch):
    def damaged(path, **options):
        program = read(path, **options)
        next(iter(program.tensors.values())).add_(1)
        return program

    read, steps = sinks.read, []
    monkeypatch.setattr(sinks, "read", damaged)
    program = export(Model(lambda m, x: x.exp() * m.w, w=randn(3)), randn(3))
    with pytest.raises(frostfold.VerificationFailed):
        frostfold.optimize(program, tmp_path / "out.pt2", rules=exp_as_power, progress=steps.append)
    assert steps.count("Rewriting") == 1


def test_a_budget_does_not_hide_a_faulty_rewrite():
    model = Model(lambda m, x: m.linear(x).sin(), linear=torch.nn.Linear(8, 8))
    report = frostfold.optimize(export(model, randn(2, 8)), rules=wrong("sin"), precision="bf16", max_error=0.5).report
    assert report.warnings[0].startswith("Left out wrong-sin")
    assert report.verification.error < 0.02


def test_a_budget_does_not_hide_a_faulty_rewrite_that_waits_for_a_checked_dtype():
    @rule("wrong-if-sure", [aten.sin], exact=False)
    def enlarge_if_sure(g, node):
        return wrong("sin").apply(g, node) if operand(node) in g.sure_dtypes else None

    program = export(Model(lambda m, x: m.linear(x) + x.sin(), linear=torch.nn.Linear(8, 8)), randn(2, 8))
    report = frostfold.optimize(program, rules=enlarge_if_sure, precision="bf16", max_error=0.5).report
    assert report.warnings[0].startswith("Left out wrong-if-sure")


def test_a_verdict_that_rests_on_the_example_alone_gets_a_warning():
    def body(m, x):
        torch._assert_async((x == m.example).all(), "not the example")
        return x * 2

    x = randn(8)
    (warning,) = frostfold.optimize(export(Model(body, example=x.clone()), x)).report.warnings
    assert ("Only the example" in warning, "not the example" in warning) == (True, True)
