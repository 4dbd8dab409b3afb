"""Models to try frostfold on. `python -m sample_models NAME` exports one."""

import torch

from sample_models.full_size import FULL_SIZE
from sample_models.hub import HUB
from sample_models.sample import Sample
from sample_models.seeded import SEEDED

__all__ = ["BUILDERS", "Sample", "build"]

BUILDERS = SEEDED | FULL_SIZE | HUB


def build(name: str, **sizes: int) -> Sample:
    """The same model and example inputs on every call. `sizes` is `batch` and, for text, `length`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sample = BUILDERS[name](**sizes)
    sample.module.eval()
    return sample
