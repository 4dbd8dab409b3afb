from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostfold
from frostfold.files.provenance import Provenance
from tests.support import Model, batch_norm, conv, cube, export, randn, save


def network():
    def body(m, x):
        return m.drop(m.linear(m.layer_norm(m.norm(m.conv(x)).relu_()))).softmax(-1)

    layers = {"layer_norm": nn.LayerNorm(4), "linear": nn.Linear(4, 4), "drop": nn.Dropout()}
    return Model(body, conv=conv(), norm=batch_norm(), **layers)


def caught(path, *names):
    return [name for name in names if not frostfold.check(path, forbid=name)]


@pytest.mark.parametrize("decomposed", [False, True])
def test_forbid_knows_every_spelling(tmp_path, decomposed):
    path = save(tmp_path, network(), cube(), decomposed=decomposed)
    present = ["batch_norm", "aten.batch_norm", "aten::batch_norm", "torch.ops.aten.batch_norm.default"]
    present += ["native_batch_norm", "relu", "conv2d", "convolution", "layer_norm", "softmax", "linear"]
    assert caught(path, *present, "conv1d", "relu6", "group_norm", "log_softmax", "add.Tensor", "cond") == present


def test_an_in_place_name_catches_only_itself(tmp_path):
    path = save(tmp_path, Model(lambda m, x: x.relu().add_(1)), randn(3))
    assert caught(path, "relu_", "add_", "add") == ["add_", "add"]


def test_forbid_looks_inside_subgraphs(tmp_path):
    model = Model(lambda m, x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)))
    assert caught(save(tmp_path, model, randn(3)), "cos", "tan", "cond") == ["cos", "cond"]


def test_the_cpu_target_is_frozen_and_hides_no_op(tmp_path, onednn_wins):
    output = tmp_path / "out.pt2"
    report = frostfold.optimize(save(tmp_path, network(), cube()), output, target="cpu", verify=False).report
    assert "conv2d" not in report.after.ops_by_kind
    assert caught(output, "conv2d", "relu", "linear", "batch_norm") == ["conv2d", "relu", "linear"]
    assert frostfold.check(output, frozen=True)


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"precision": "bf16"}])
def test_frozen_passes_a_file_whose_lowering_settles_a_dtype(tmp_path, onednn_wins, options):
    model = Model(lambda m, x: (m.conv(x), m.norm(x).sin()), conv=conv(), norm=batch_norm())
    report = frostfold.optimize(export(model, cube()), tmp_path / "out.pt2", verify=False, **options).report
    assert report.rule_counts["batch-norm-to-affine"] == 1
    assert frostfold.check(tmp_path / "out.pt2", frozen=True)


def test_frozen_passes_layers_that_only_casts_would_let_merge(tmp_path):
    model = Model(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    frostfold.optimize(export(model, randn(2, 4)), tmp_path / "out.pt2", precision="bf16", verify=False)
    assert frostfold.preview(tmp_path / "out.pt2").rule_counts["merge-siblings"] == 1
    assert frostfold.check(tmp_path / "out.pt2", frozen=True)


def test_frozen_passes_attention_behind_a_lowered_conv(tmp_path, onednn_wins):
    model = Model(lambda m, x: F.scaled_dot_product_attention(y := m.conv(x), y, y).sum(), conv=conv())
    report = frostfold.optimize(export(model, cube()), tmp_path / "out.pt2", target="cpu", verify=False).report
    assert report.rule_counts["attention-layout"] == 1
    assert frostfold.check(tmp_path / "out.pt2", frozen=True)


def test_frozen_is_judged_under_the_options_given(tmp_path):
    source, output = save(tmp_path, network(), cube()), tmp_path / "out.pt2"
    frostfold.optimize(source, output, exact=True, verify=False)
    assert not frostfold.check(source, frozen=True, exact=True)
    assert frostfold.check(output, frozen=True, exact=True)
    assert not frostfold.check(output, frozen=True)


def test_limits_are_inclusive_and_count_external_weights(tmp_path):
    source, output = save(tmp_path, network(), cube()), tmp_path / "out.pt2"
    report = frostfold.optimize(source, output, weights="external", verify=False).report
    size, ops = sum(report.files.values()), report.after.ops
    assert frostfold.check(output, max_size=size, max_ops=ops)
    assert [len(gate.breaches) for gate in frostfold.check(output, max_size=size - 1, max_ops=ops - 1).gates] == [1, 1]
    assert not frostfold.check(output, max_ops=0)
    assert not frostfold.check(output, max_size=0)


@pytest.mark.parametrize("decomposed", [False, True])
def test_forbid_knows_aliases(tmp_path, decomposed):
    model = Model(lambda m, x: nn.functional.dropout2d(torch.concat([x, x]).clip(0, 1)) * x.sum().item())
    path = save(tmp_path, model, cube(), decomposed=decomposed)
    for name in ("cat", "clamp", "item") if decomposed else ("cat", "clamp", "item", "dropout"):
        assert not frostfold.check(path, forbid=[name]).passed


def test_frozen_passes_large_folded_values_that_turn_out_equal(tmp_path):
    model = Model(lambda m, x: (x * m.a.repeat(5000)).sin() * m.b.repeat(10_000), a=torch.ones(4), b=torch.ones(2))
    report = frostfold.optimize(save(tmp_path, model, randn(20_000)), tmp_path / "out.pt2").report
    assert len(report.folded) == 2
    assert frostfold.check(tmp_path / "out.pt2", frozen=True)


@pytest.mark.parametrize("recorded", [None, ["fold-affine"], ["fold-affine", "batch-norm-to-affine"]])
def test_frozen_holds_a_file_only_to_the_rules_that_its_writer_knew(tmp_path, monkeypatch, recorded):
    model = Model(lambda m, x: m.norm(m.conv(x).relu()), conv=conv(), norm=batch_norm())
    with monkeypatch.context() as patch:
        patch.setattr(
            Provenance, "to_json", lambda self, stored=Provenance.to_json: stored(replace(self, rules=recorded))
        )
        frostfold.optimize(save(tmp_path, model, cube()), tmp_path / "out.pt2", skip="batch-norm-to-affine")
    assert frostfold.check(tmp_path / "out.pt2", frozen=True).passed == ("batch-norm-to-affine" not in (recorded or []))


def test_frozen_passes_the_file_of_another_release_under_its_own_options(tmp_path, monkeypatch):
    source, output = save(tmp_path, network(), cube()), tmp_path / "out.pt2"
    with monkeypatch.context() as patch:
        patch.setattr("frostfold.pipeline.planning.VERSION", "0.0.1")
        patch.setattr("frostfold.rewriting.rules.binary_folding.read_affine", lambda g, node: None)
        frostfold.optimize(source, output, skip="eval-dropout", verify=False)
    assert frostfold.preview(output).rule_counts["fold-affine"] > 0
    assert frostfold.check(output, frozen=True, skip="eval-dropout")
    assert "would apply eval-dropout" in frostfold.check(output, frozen=True).gates[0].breaches
