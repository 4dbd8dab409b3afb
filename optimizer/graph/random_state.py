"""Runs a program on seeded random numbers, and leaves the caller's own as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def can_be_seeded(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """A program on a GPU may draw on the CPU too."""
    gpus = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield
