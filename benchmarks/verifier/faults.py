"""Seeded faults, of the kinds that a wrong rewrite would cause."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.verifier.subjects import Subject

_PROBES = 3
# Far above the rounding of float64, and far below that of float32.
_LEAST_CHANGE = 1e-10

_WRONG_MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    "ignored": torch.ones_like,
    "mirrored": lambda mask: mask.flip(-1),
    "shifted": lambda mask: mask.roll(1, -1),
    "taken for right padding": lambda mask: (torch.arange(mask.shape[1]) < mask.sum(-1, keepdim=True)).to(mask.dtype),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    place: str
    subject: Subject


class _WrongMask(nn.Module):
    def __init__(self, inner: nn.Module, mistake: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.inner, self.mistake = inner, mistake

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.inner(ids, self.mistake(mask))


def faults_in(subject: Subject, count: int, seed: int) -> Iterator[Fault]:
    """The kinds take turns, each at a random place."""
    chance = random.Random(seed)
    kinds = ["scale", "dropped bias", "swapped rows", *(["wrong mask"] if subject.has_mask else [])]
    for number in range(count):
        kind, module = kinds[number % len(kinds)], copy.deepcopy(subject.module)
        if kind == "wrong mask":
            place = chance.choice(list(_WRONG_MASKS))
            module = _WrongMask(module, _WRONG_MASKS[place]).eval()
        else:
            place = _damage(module, kind, chance)
        yield Fault(kind, place, Subject(module, subject.example, subject.has_mask))


@torch.no_grad()
def _damage(module: nn.Module, kind: str, chance: random.Random) -> str:
    """Edits one parameter, and returns its name."""
    suffix = "bias" if kind == "dropped bias" else "weight"
    places = {name: tensor for name, tensor in module.named_parameters() if name.endswith(suffix)}
    if kind == "swapped rows":
        # Two rows of a vocabulary matter to two words only, and no sample of inputs would hold them.
        tables = [part.weight for part in module.modules() if isinstance(part, nn.Embedding)]
        places = {name: w for name, w in places.items() if w.dim() > 1 and not any(w is table for table in tables)}
    name = chance.choice(list(places))
    tensor = places[name]
    if kind == "scale":
        tensor.mul_(1.1 if tensor.element_size() == 2 else 1.01)
    elif kind == "dropped bias":
        tensor.zero_()
    else:
        rows = chance.sample(range(len(tensor)), 2)
        tensor[rows] = tensor[rows[::-1]]
    return name


@dataclass(frozen=True)
class Effect:
    """Relative L2 distances from the right model in float64, on inputs that the verifier never sees."""

    #: Of the faulty model in float64.
    of_fault: float
    #: Of the right model in its own precision.
    of_rounding: float

    @property
    def changes_an_output(self) -> bool:
        return self.of_fault > _LEAST_CHANGE


class Oracle:
    """Tells what a fault does, with no help from frostfold."""

    def __init__(self, subject: Subject) -> None:
        self._probes = [_probe(subject) for _ in range(_PROBES)]
        self._truth = self._outputs(subject, wide=True)
        self._rounding = self._distance(self._outputs(subject, wide=False))

    def effect_of(self, fault: Fault) -> Effect:
        return Effect(self._distance(self._outputs(fault.subject, wide=True)), self._rounding)

    def _distance(self, outputs: Tensor) -> float:
        return float((outputs - self._truth).norm() / self._truth.norm())

    @torch.no_grad()
    def _outputs(self, subject: Subject, *, wide: bool) -> Tensor:
        module, probes = copy.deepcopy(subject.module), self._probes
        if wide:
            module = module.double()
            probes = [[value.double() if value.is_floating_point() else value for value in probe] for probe in probes]
        return torch.cat([leaf.double().flatten() for probe in probes for leaf in tree_leaves(module(*probe))])


def _probe(subject: Subject) -> list[Tensor]:
    first = subject.example[0]
    if first.is_floating_point():
        return [torch.randn_like(first)]
    mask = (torch.rand(first.shape) < 0.7).long()
    mask[:, 1] = 1
    return [torch.randint(500, first.shape), mask][: len(subject.example)]
