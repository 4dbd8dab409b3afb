"""Holds the engine to eager PyTorch on random graphs. `make fuzz-engine` runs many more."""

import math
import os
import random

import pytest
import torch
from torch.export import Dim

from tests.random_programs import STEPS, random_program
from tests.runtime.engine.harness import OnEngine
from tests.runtime.engine.random_steps import KERNEL_STEPS
from tests.support import assert_behaves_like, export
from tests.test_random_programs import export_module

SHARD = 20
PROGRAMS = int(os.environ.get("FROSTFOLD_PROGRAMS", 2 * SHARD))
FIRST_SEED = int(os.environ.get("FROSTFOLD_SEED", 0))
TOLERANCE = 2e-4


def kernels_checked(seed):
    """How many kernels the program has on the engine: none if export fails on it, or gets it wrong itself."""
    chance = random.Random(f"options {seed}")
    # Less than a vector, or some vectors and a ragged edge.
    model, example = random_program(seed, chance.choice([4, 4, 6, 18]), STEPS + chance.choice([[], KERNEL_STEPS * 5]))
    is_dynamic = chance.random() < 0.2
    options = {"dynamic": [{0: Dim.AUTO}] if is_dynamic else None, "decomposed": chance.random() < 0.1}
    calls = [(torch.randn(batch if is_dynamic else 3, *example.shape[1:]),) for batch in (3, 5, 2)]
    last = calls[-1][0].view(-1)
    last[chance.randrange(len(last))] = math.nan
    try:
        engine = OnEngine(model, example, **options)
        # Attention gives up on a NaN, as it should.
        assert_behaves_like(model, lambda x: engine(x) if x.isnan().any() else engine.natively(x), calls, TOLERANCE)
    except Exception:
        if exports_faithfully(model, example, calls, options):
            raise
        return 0
    return engine.kernels.total()


def exports_faithfully(model, example, calls, options):
    try:
        assert_behaves_like(model, export_module(export(model, example, **options)), calls, TOLERANCE)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("first", range(FIRST_SEED, FIRST_SEED + PROGRAMS, SHARD))
def test_random_programs(first, threads):
    with_kernels = 0
    for seed in range(first, first + SHARD):
        print(f"kernels_checked({seed})")
        threads(1 + seed % 3)
        with_kernels += kernels_checked(seed) > 0
    assert with_kernels >= SHARD / 2
