"""One call of a program."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """The flat inputs of one call, on the CPU, with a label for messages. Whoever runs it works on a copy."""

    label: str
    inputs: list[Any]
    #: A made-up input may break rules that no guard states. If the original fails on one, it is passed over.
    made_up: bool = True
    #: Whether it is one of the user's own.
    is_given: bool = False
    #: Whether it is unlike real use on purpose, so that no error budget should be held to it.
    is_extreme: bool = False
