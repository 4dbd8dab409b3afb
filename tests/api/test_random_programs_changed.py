"""Random programs with other weights than they were optimized for, and in a lower precision."""

import copy
import os

import pytest
import torch

import frostfold
from tests.api.test_split import joined, written_halves
from tests.random_programs import random_program
from tests.support import assert_behaves_like, export, like

SEEDS = range(int(os.environ.get("FROSTFOLD_PROGRAMS", 240)) // 30)


def retrained(model):
    """Positive factors keep each variance positive."""
    other = copy.deepcopy(model)
    for tensor in other.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(torch.empty(()).uniform_(0.5, 1.5))
    return other


@pytest.mark.parametrize("seed", SEEDS)
def test_the_halves_take_other_weights(tmp_path, seed):
    model, example = random_program(seed)
    other, halves = retrained(model), written_halves(tmp_path, export(model, example), verify=False)
    assert_behaves_like(other, joined(halves, other), [(example,), like((example,))], 2e-4, scribble=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_refold_takes_other_weights(seed):
    model, example = random_program(seed)
    other, frozen = retrained(model), frostfold.freeze(model, (example.clone(),), verify=False)
    frozen.refold(other.state_dict())
    assert_behaves_like(other, frozen, [(example,), like((example,))], 2e-4, scribble=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lower_precision_stays_close_and_leaves_nothing_to_fold(tmp_path, seed):
    model, example = random_program(seed)
    output = tmp_path / "out.pt2"
    frostfold.optimize(export(model, example), output, precision="fp16", verify=False, check_graph=True)
    assert_behaves_like(model, frostfold.load(output), [(example,)], 2e-2)
    assert frostfold.check(output, frozen=True).gates[0].breaches == []
