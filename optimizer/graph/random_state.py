"""Runs a program on seeded random numbers, and leaves the caller's own as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def can_be_seeded(device: torch.device) -> bool:
    return device.type == "cpu" or hasattr(getattr(torch, device.type, None), "default_generators")


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """A program on a GPU may draw on the CPU too."""
    gpus = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(devices=gpus, device_type=device.type):
        generators = [torch.get_device_module(device).default_generators[gpu] for gpu in gpus]
        for generator in (torch.default_generator, *generators):
            generator.manual_seed(seed)
        yield
