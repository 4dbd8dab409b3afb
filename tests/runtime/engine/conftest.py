import os
import random

import pytest
import torch

from frostfold.runtime.engine import regions
from frostfold.runtime.engine.native.machine import ISA_VARIABLE

pytest.register_assert_rewrite("tests.runtime.engine.harness")

from tests.runtime.engine.harness import GuardedMemory  # noqa: E402

# The processor's own vectors, and two narrower kinds.
WIDTHS = (os.environ.get(ISA_VARIABLE, ""), "avx2", "sse")
SEEDS = int(os.environ.get("FROSTFOLD_KERNEL_SEEDS", len(WIDTHS)))


@pytest.fixture(autouse=True)
def every_op_is_claimed(monkeypatch):
    monkeypatch.setattr(regions, "FEWEST_SMALL_KERNELS", 1)


@pytest.fixture
def threads():
    """Sets the number of threads, and has them share even the smallest work."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("frostfold.runtime.engine.schedule._LEAST_SHARED_WORK", 0)
        usual = torch.get_num_threads()
        yield torch.set_num_threads
        torch.set_num_threads(usual)


@pytest.fixture(params=range(SEEDS))
def chance(request, monkeypatch):
    """A source of random shapes. Seeds take turns at vector widths, numbers of threads and sides of the guard pages."""
    seed = request.param
    monkeypatch.setenv(ISA_VARIABLE, WIDTHS[seed % 3])
    monkeypatch.setattr("frostfold.runtime.engine.schedule._LEAST_SHARED_WORK", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: (3, 2, 1, 5)[seed % 4])
    torch.manual_seed(seed)
    source = random.Random(f"{request.node.originalname} {seed}")
    source.guarded = GuardedMemory(at_start=seed % 5 == 2)
    source.guarded.install(monkeypatch)
    return source
