"""Times `freeze`, `refold` and the check for changed weights, and the `inductor` backend of fusion groups."""

import ctypes
import gc
import mmap
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import frostfold
from frostfold.api.bench import interleave
from sample_models import build


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resident_megabytes() -> float:
    """On Linux with glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def refolding(name: str, target: str) -> None:
    sample = build(name)
    freeze = partial(frostfold.freeze, sample.module, (), sample.inputs, target=target)
    frozen = freeze()
    weights = {key: value for key, value in sample.module.state_dict().items() if value.is_floating_point()}
    largest = max(
        (key for key in weights if weights[key].dim() > 1 and "embed" not in key), key=lambda key: weights[key].numel()
    )
    rounds = []
    for step in range(1, 4):
        new = {key: value * (1 + step / 100) for key, value in weights.items()}
        one = {largest: new[largest] * 2}
        rounds.append([seconds(freeze), seconds(partial(frozen.refold, new)), seconds(partial(frozen.refold, one))])
    again, whole, part = map(statistics.median, zip(*rounds, strict=True))
    call, check = map(statistics.median, interleave([partial(frozen, **sample.inputs), frozen.is_stale], 0.5))
    print(
        f"| {name}, {target} | {again:.1f} s | {again / whole:.0f}x | {again / part:.0f}x | {check / call:.2%} |",
        flush=True,
    )


def memory(name: str) -> None:
    held = []
    for discard in (False, True):
        before, sample = resident_megabytes(), build(name)
        for parameter in sample.module.parameters():
            parameter.data = parameter.data.clone()  # as after training, and not mapped from the checkpoint
        frozen = frostfold.freeze(sample.module, (), sample.inputs, target="cpu", discard_parameters=discard)
        held.append(resident_megabytes() - before)
        del frozen, sample, parameter
    print(f"{name}: module and frozen module hold {held[0]:.0f} MB, and {held[1]:.0f} MB with discard_parameters")


class Chain(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return ((x * y + 1).tanh() * x - y).sigmoid() * 2 + x


def elementwise_group(sizes: tuple[int, int]) -> None:
    inputs = torch.randn(sizes), torch.randn(sizes)
    program, runs = torch.export.export(Chain(), inputs), []
    with tempfile.TemporaryDirectory() as folder:
        for name, fuse in (("plain", None), ("fused", "inductor=add,sub,mul,tanh,sigmoid")):
            frostfold.optimize(program, Path(folder, f"{name}.pt2"), fuse=fuse)
            runs.append(partial(frostfold.load(Path(folder, f"{name}.pt2")), *inputs))
        torch.testing.assert_close(runs[1](), runs[0]())
        plain, fused = map(statistics.median, interleave(runs, 0.5))
    print(f"eight elementwise ops on {sizes}: the inductor group is {plain / fused:.2f}x")


if __name__ == "__main__":
    for model in ("bert-base", "resnet-50"):
        for chosen in ("portable", "cpu"):
            refolding(model, chosen)
    memory("bert-base")
    for extent in (64, 1024):
        elementwise_group((extent, extent))
