"""What a lower precision costs in the terms of the task: the choices of logits, and the directions of embeddings."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.graph.nodes import arguments, aten, dtype, is_tensor, operand, packet, rank, shape
from frostfold.graph.program import Program
from frostfold.report.records import Verification
from frostfold.verification.observations import Role, Slot

_SOFTMAX, _LOG_SOFTMAX = ops.named("softmax _softmax"), ops.named("log_softmax _log_softmax")
_CARRIERS = ops.RESHAPES | ops.CASTS | ops.named("alias contiguous slice select")
# Anything narrower is rather a few quantities than a direction. A higher rank is an image, or attention's cache.
_NARROWEST_EMBEDDING, _HIGHEST_RANK = 16, 3


class Quality:
    """Each figure is a mean over the rows of all calls. Of several runs of one call, a row counts at its worst."""

    def __init__(self, original: Program) -> None:
        self._logits: set[Slot] = set()
        self._probabilities: set[Slot] = set()
        self._embeddings: set[Slot] = set()
        for index, node in enumerate(original.user_outputs()):
            if is_tensor(node) and rank(node) and dtype(node).is_floating_point and shape(node)[-1] != 1:
                self._classify(Slot(Role.OUTPUT, index), node)
        self._agreements: list[Tensor] = []
        self._divergences: list[Tensor] = []
        self._cosines: list[Tensor] = []

    def _classify(self, slot: Slot, node: Node) -> None:
        last, width = _origin(node), shape(node)[-1]
        if packet(last) in _SOFTMAX | _LOG_SOFTMAX:
            is_over_rows = arguments(last)["dim"] in (-1, rank(last) - 1)
            if is_over_rows and _is_linear(_origin(operand(last))):
                (self._probabilities if packet(last) in _SOFTMAX else self._logits).add(slot)
        elif _is_linear(last):
            self._logits.add(slot)
        elif rank(node) <= _HIGHEST_RANK and isinstance(width, int) and width >= _NARROWEST_EMBEDDING:
            self._embeddings.add(slot)

    def add(self, slot: Slot, expected: Tensor, runs: Sequence[Tensor]) -> None:
        if slot not in self._logits | self._probabilities | self._embeddings or not expected.numel():
            return
        wanted, *found = (value.to_dense().cpu().float().reshape(-1, value.shape[-1]) for value in (expected, *runs))
        if slot in self._embeddings:
            cosines = torch.stack([torch.cosine_similarity(wanted, rows, eps=0) for rows in found])
            self._cosines.append(cosines.amin(0).clamp(max=1))
            return
        if slot in self._probabilities:
            wanted, *found = (rows.clamp(min=torch.finfo().tiny).log() for rows in (wanted, *found))
        self._agreements.append(torch.stack([wanted.argmax(-1) == rows.argmax(-1) for rows in found]).all(0).float())
        self._divergences.append(torch.stack([_divergence(wanted, rows) for rows in found]).amax(0))

    def added_to(self, outline: Verification) -> Verification:
        return replace(
            outline,
            top1_agreement=_mean(self._agreements),
            kl_divergence=_mean(self._divergences),
            cosine_similarity=_mean(self._cosines),
        )


def _origin(node: Node) -> Node:
    while packet(node) in _CARRIERS:
        node = operand(node)
    return node


def _is_linear(node: Node) -> bool:
    return packet(node) in (aten.linear, aten.addmm)


def _divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """For each row of logits, in nats. A class that both rule out adds a NaN, which counts as zero."""
    terms = torch.kl_div(actual.log_softmax(-1), expected.log_softmax(-1), reduction=0, log_target=True)
    return terms.nansum(-1).clamp(min=0)


def _mean(parts: list[Tensor]) -> float | None:
    """A row that is not finite, or has no direction, is left out."""
    values = torch.cat([torch.empty(0), *parts])
    finite = values[values.isfinite()]
    return float(finite.double().mean()) if len(finite) else None
