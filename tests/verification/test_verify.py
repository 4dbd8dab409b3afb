import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.extend import register_backend
from frostfold.folding import fold
from frostfold.rewriting.matchers import affine
from frostfold.verification.compare import error
from tests.support import Model, batch_norm, conv, cube, export, randn

EXAMPLE = torch.tensor([[1.0, 2, 3]]).repeat(4, 1)


def verdict(first, second, **options):
    members = {"w": torch.ones(3), "count": torch.zeros(3)}
    programs = (
        export(Model(body, **members), EXAMPLE, dynamic=[{0: Dim("rows", max=100)}]) for body in (first, second)
    )
    return frostfold.verify(*programs, **options)


def test_equal_random_programs_agree():
    result = verdict(*[lambda m, x: x + torch.rand_like(x) * m.count.add_(1)] * 2)
    assert (result.passed, result.error) == (True, 0)
    assert result.cases[-2:] == ["inputs_0.0=1", "inputs_0.0=9"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda m, x: x * 1e-9, lambda m, x: x * 1.001e-9, "output 0 is off"),
        (lambda m, x: x + 0, lambda m, x: x.abs(), "off"),
        (lambda m, x: x / 4, lambda m, x: x / x.shape[0], "off"),
        (lambda m, x: x + 1, lambda m, x: x + m.count.add_(1), "off"),
        (lambda m, x: (m.count.add_(1), x + 1)[1], lambda m, x: (m.count.add_(2), x + 1)[1], "state 'count'"),
        (lambda m, x: x + 1, lambda m, x: x.add_(1).clone(), "after the call"),
        (lambda m, x: (x + 1, m.w.clone()), lambda m, x: (x + 1, m.w), "output 1"),
        (lambda m, x: (x - 2).log(), lambda m, x: (x - 2).log().nan_to_num(), "NaNs"),
        (lambda m, x: x + 1, lambda m, x: (x + 1).double(), "float64"),
        (lambda m, x: x.long(), lambda m, x: x.long() + 1, "other values"),
        (lambda m, x: x + 1, lambda m, x: (x + 1,), "nested"),
    ],
)
def test_differences_are_found(first, second, message):
    result = verdict(first, second)
    assert not result
    assert message in result.failure


def test_a_mask_value_does_not_hide_errors_beside_it():
    expected = torch.cat([randn(10), torch.full((90,), -1e9)])
    assert error(expected, expected + 0.01) > 1e-3
    assert error(expected, expected * (1 + 1e-7)) < 1e-6
    assert error(torch.tensor([math.nan, math.inf, 1]), torch.tensor([math.nan, math.inf, 1])) == 0


def test_the_users_inputs_are_used(tmp_path):
    bodies = (lambda m, x: x + 0, lambda m, x: x.clamp(max=1000))
    assert verdict(*bodies)
    save_file({"inputs_0": torch.full((2, 3), 5000.0)}, tmp_path / "large.safetensors")
    assert not verdict(*bodies, inputs=tmp_path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"x": randn(2, 3)}, "takes"),
        ({"inputs_0": randn(2, 3).half()}, "float16"),
        ({"inputs_0": randn(2, 4)}, "must be 3"),
    ],
)
def test_unfit_inputs_are_named(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "inputs.safetensors")
    with pytest.raises(frostfold.UnusableInput, match=message):
        verdict(*[lambda m, x: x + 1] * 2, inputs=tmp_path / "inputs.safetensors")


def test_an_original_that_cannot_run_is_not_called_verified(tmp_path):
    program = export(Model(lambda m, ids: m.words(ids), words=nn.Embedding(3, 2)), torch.tensor([7]))
    with pytest.raises(frostfold.VerificationFailed, match="Cannot verify"):
        frostfold.optimize(program, tmp_path / "out.pt2")
    assert list(tmp_path.iterdir()) == []


def two_blocks():
    return export(
        Model(lambda m, x: m.norm(m.a(x)).relu() * (m.b(x.sin()) / 3), a=conv(), b=conv(), norm=batch_norm()), cube()
    )


def test_a_faulty_rewrite_is_found_and_left_out(tmp_path, monkeypatch):
    right = affine.Affine.vectors

    def wrong_for_division(self, g, channels):
        return (None, None) if "div" in self.node.name else right(self, g, channels)

    monkeypatch.setattr(affine.Affine, "vectors", wrong_for_division)
    report = frostfold.optimize(two_blocks(), tmp_path / "out.pt2").report
    assert report.verification.passed
    assert [rewrite.node for rewrite in report.rewrites] == ["batch_norm"]
    assert "fold-affine at div (support.py:" in report.warnings[0]


def test_a_fault_outside_the_rules_leaves_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr(fold, "with_strides", lambda value, strides: value * 1.01)
    with pytest.raises(frostfold.VerificationFailed, match="nothing was written"):
        frostfold.optimize(export(Model(lambda m, x: x * m.w.exp(), w=randn(3)), randn(3)), tmp_path / "out.pt2")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("uniform", [torch.tensor([3]), torch.tensor(1), torch.zeros(4, 3, dtype=torch.bool)])
def test_an_input_with_a_single_value_is_varied(uniform):
    usual = uniform.flatten()[0].item()
    bodies = (lambda m, x, k: x * k, lambda m, x, k: x * usual)
    assert not frostfold.verify(*(export(Model(body), EXAMPLE, uniform) for body in bodies))


@pytest.mark.parametrize("top", [512, None])
def test_a_narrower_range_is_a_difference(top):
    wide, narrow = (export(Model(lambda m, x: x * 2), EXAMPLE, dynamic=[{0: Dim("n", max=n)}]) for n in (top, 64))
    assert "admits fewer sizes" in frostfold.verify(wide, narrow).failure
    assert frostfold.verify(narrow, wide)


def test_state_that_only_one_program_writes_is_a_difference():
    assert "state 'count'" in verdict(lambda m, x: (m.count.add_(1), x * 2)[1], lambda m, x: x * 2).failure


def test_a_fusion_backend_is_verified_on_the_portable_target(tmp_path):
    register_backend("doubling", lambda group, inputs: lambda *args: [2 * y for y in group(*args)])
    source = export(Model(lambda m, x: x + 1), randn(4))
    frostfold.optimize(source, tmp_path / "out.pt2", fuse="doubling=add", verify=False)
    assert "output 0 is off" in frostfold.verify(source, tmp_path / "out.pt2").failure
