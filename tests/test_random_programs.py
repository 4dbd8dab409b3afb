"""Holds the optimizer, with verification off, to the exported program on random graphs. `make fuzz` runs many more."""

import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import frostfold
from tests.random_programs import random_program
from tests.support import assert_behaves_like, export

SHARDS = 4
#: The share of programs that export may fail on, or get wrong itself.
MOST_REJECTED = 0.1
PROGRAMS = int(os.environ.get("FROSTFOLD_PROGRAMS", 240))
FIRST_SEED = int(os.environ.get("FROSTFOLD_SEED", 0))


def check(number, target, dynamic, decomposed):
    model, example = random_program(number)
    calls = [(torch.randn(batch if dynamic else 3, *example.shape[1:]),) for batch in (3, 5, 2)]
    try:
        program = export(model, example, dynamic=[{0: Dim.AUTO}] if dynamic else None, decomposed=decomposed)
        # Export has faults of its own, and those are not ours to answer for.
        assert_behaves_like(model, export_module(program), calls, 2e-4)
    except Exception:
        return False
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.pt2")
        frostfold.optimize(program, output, target=target, weights="embedded", verify=False, check_graph=True)
        for candidate in (torch.export.load(output).module(), frostfold.load(output)):
            assert_behaves_like(model, candidate, calls, 2e-4)
        if target == "portable":
            again = frostfold.preview(output)
            assert (again.rewrites, again.folded) == ([], [])
        else:
            assert frostfold.check(output, frozen=True).gates[0].breaches == []
    return True


def export_module(program):
    """On state of its own, so that the program stays as it was exported."""
    module = program.module()
    for name, buffer in module.named_buffers():
        setattr(module, name, buffer.clone())
    return module


@pytest.mark.parametrize("shard", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARDS))])
def test_random_programs(shard, onednn_wins):
    chance, count, rejected = random.Random(FIRST_SEED + shard), PROGRAMS // SHARDS, 0
    for _ in range(count):
        target, dynamic, decomposed = chance.choice(["portable", "cpu"]), chance.random() < 0.25, chance.random() < 0.25
        number = chance.getrandbits(32)
        print(f"check({number}, {target!r}, {dynamic}, {decomposed})")
        if not check(number, target, dynamic, decomposed):
            rejected += 1
    assert rejected <= MOST_REJECTED * count


@pytest.mark.parametrize(
    ("number", "dynamic", "decomposed"),
    [(11203, False, False), (12295, True, False), (12461, False, True), (20645, False, False), (31645, True, False)],
)
def test_programs_whose_last_steps_once_left_more_to_do(number, dynamic, decomposed):
    assert check(number, "portable", dynamic, decomposed)
