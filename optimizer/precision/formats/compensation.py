"""Rounds a weight one input channel at a time, and lets the channels after it make up for the error, as GPTQ does."""

import torch
from torch import Tensor

_BLOCK = 128
# The correlations of this many channels take 256 MB. Those of a wider layer are used a span at a time.
_WIDEST = 8192
_LEAST_DAMPING = 0.01


def compensated(weight: Tensor, scales: Tensor, limits: tuple[int, int], rows: Tensor) -> Tensor:
    """The weight in int8, for the least error on inputs like `rows`. `scales` is [output, group]."""
    whole = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
    steps, group = scales.T.contiguous(), weight.shape[1] // scales.shape[1]
    for span in torch.arange(weight.shape[1], device="cpu").split(_WIDEST):
        # The loudest channels go first, while the most others are left to make up for them.
        order = span[rows[:, span].square().sum(0).argsort(descending=True, stable=True)]
        own_steps = [steps[channel // group] for channel in order.tolist()]
        whole[:, order] = _in_turn(weight.T[order], own_steps, limits, _feedback(rows[:, order])).T
    return whole


def _feedback(rows: Tensor) -> Tensor:
    """[later, earlier]: the share of an earlier channel's error that a later one takes on."""
    count, channels = rows.shape
    rows = rows.flip(1) / rows.abs().max().clamp_min(1e-30)
    products = rows.T @ rows
    # With few rows beside the channels, most correlations are chance.
    energy = products.diagonal()
    energy += energy * (channels / (channels + count)) * 0.5 + _LEAST_DAMPING * energy.median() + 1e-12
    factor, failed = torch.linalg.cholesky_ex(products)
    return torch.zeros_like(products) if failed else (factor / factor.diagonal()).flip(0, 1).T.contiguous()


def _in_turn(columns: Tensor, steps: list[Tensor], limits: tuple[int, int], feedback: Tensor) -> Tensor:
    """`columns` is [input, output]. Each is overwritten with its error."""
    whole = torch.empty(columns.shape, dtype=torch.int8, device="cpu")
    for start in range(0, len(columns), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = torch.addmm(columns[block], feedback[block, :start], columns[:start])
        for channel, target in enumerate(wanted, start):
            target.addmv_(columns[start:channel].T, feedback[channel, start:channel])
            levels = target.div_(steps[channel]).round_().clamp_(*limits)
            columns[channel].addcmul_(levels, steps[channel], value=-1)
        whole[block] = wanted
    return whole
