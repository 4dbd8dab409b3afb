import pytest
import torch

import frostfold
from tests.support import Model, batch_norm, conv, cube, randn, save


@pytest.fixture
def diff(tmp_path):
    def compare(a, b, x=None, y=None):
        x = randn(3) if x is None else x
        return frostfold.diff(save(tmp_path, a, x, name="a"), save(tmp_path, b, x if y is None else y, name="b"))

    return compare


def edits(difference):
    return [line.sign + line.op for hunk in difference.hunks for line in hunk if line.sign != " "]


def test_renumbered_nodes_are_not_noise(diff):
    difference = diff(Model(lambda m, x: x.sin().exp().sin()), Model(lambda m, x: x.sin().sin().exp().sin()))
    assert (edits(difference), difference.signature, difference.weights) == (["+sin"], [], [])


@pytest.mark.parametrize(
    ("a", "b", "op"),
    [
        (lambda s, c: s - c, lambda s, c: c - s, "sub"),
        (lambda s, c: s + c * 2, lambda s, c: s + c * 3, "mul"),
        (lambda s, c: (s, c), lambda s, c: (c, s), "return"),
        (lambda s, c: s.chunk(3)[0] + c, lambda s, c: s.chunk(3)[1] + c, "add"),
    ],
)
def test_other_wiring_or_arguments_are_a_difference(diff, a, b, op):
    difference = diff(Model(lambda m, x: a(x.sin(), x.cos())), Model(lambda m, x: b(x.sin(), x.cos())))
    assert (difference.identical, edits(difference)) == (False, [f"-{op}", f"+{op}"])


def test_a_change_inside_a_branch(diff):
    def branching(other):
        return Model(lambda m, x: torch.cond(x.sum() > 0, lambda y: y.sin(), other, (x,)))

    assert edits(diff(branching(lambda y: y.cos()), branching(lambda y: y.exp()))) == ["-cos", "+exp"]


def test_weights_added_removed_and_changed(diff):
    same, edited = randn(3, 3), randn(3).bfloat16()
    other = edited.clone()
    other[2] += 1
    a = Model(lambda m, x: x, same=same, edited=edited, grown=randn(2), old=randn(1))
    b = Model(lambda m, x: x, same=same.t().contiguous().t(), edited=other, grown=randn(4), new=randn(1))
    assert {change.name: (change.before, change.after) for change in diff(a, b).weights} == {
        "edited": ("bfloat16[3]", "bfloat16[3]"),
        "grown": ("float32[2]", "float32[4]"),
        "old": ("float32[1]", None),
        "new": (None, "float32[1]"),
    }


def test_the_signature(diff):
    difference = diff(Model(lambda m, x: x.sum()), Model(lambda m, x: {"total": x.sum()}), randn(3), randn(4))
    assert {change.name for change in difference.signature} == {"input inputs_0", "nesting of outputs"}


def test_where_the_weights_are_stored_is_no_difference(tmp_path):
    source = save(tmp_path, Model(lambda m, x: m.norm(m.conv(x)), conv=conv(), norm=batch_norm()), cube())
    paths = [tmp_path / f"{mode}.pt2" for mode in ("embedded", "external")]
    for path in paths:
        frostfold.optimize(source, path, weights=path.stem, verify=False)
    assert frostfold.diff(*paths).identical
    assert edits(frostfold.diff(source, paths[1])) == ["-conv2d", "-batch_norm", "+conv2d"]
    paths[1].with_suffix(".safetensors").unlink()
    with pytest.raises(frostfold.UnusableInput, match="is missing"):
        frostfold.diff(*paths)
