"""All that a caller can observe of one call."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from frostfold.verification.compare import as_real


class Role(Enum):
    """Each value is the way in which messages name a slot of that role."""

    OUTPUT = "output {}"
    INPUT = "input '{}' after the call"
    STATE = "state '{}'"


@dataclass(frozen=True)
class Slot:
    """One observable value: an output by its position, or an input or a piece of state by its name."""

    role: Role
    key: int | str

    def __str__(self) -> str:
        return self.role.value.format(self.key)


#: The tensors in it are live: state changes with the next call.
Observation = dict[Slot, Any]


class Mismatch(Exception):
    """The programs differ. The message says where and how."""


def kind_of(value: Any) -> str:
    """What must be equal before two values are worth comparing."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__ if isinstance(value, (int, float)) else repr(value)


def require_same_kind(slot: Slot, expected: Any, actual: Any, label: str) -> None:
    if kind_of(expected) != kind_of(actual):
        raise Mismatch(f"{slot} is {kind_of(actual)} instead of {kind_of(expected)} on {label}")


def numbers_in(value: Any) -> Tensor:
    """The value as a real tensor on the CPU, which is empty if the value is no number."""
    if isinstance(value, Tensor):
        return as_real(value)
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return torch.empty(0)
