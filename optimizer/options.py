"""The options of `optimize`, checked once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from frostfold.errors import UnusableInput, suggestion
from frostfold.sizes import MIB, parse_size

if TYPE_CHECKING:
    from torch.fx import Node

    from frostfold.rewrite.rule import Rule

StrPath = str | os.PathLike[str]
TARGETS = ("portable", "cpu", "cuda")
WEIGHT_MODES = ("both", "embedded", "external")


def _quiet(step: str) -> None:
    pass


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name; `imports` is `--import`."""

    target: str = "portable"
    device: str = "cpu"
    weights: str = "both"
    exact: bool = False
    skip: tuple[str, ...] = ()
    keep: tuple[str | Callable[[Node], bool], ...] = ()
    max_growth: int | None = None
    pin: Mapping[str, int] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    inputs: StrPath | None = None
    checkpoint: StrPath | None = None
    fuse: Mapping[str, Collection[str]] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    verify: bool = True
    progress: Callable[[str], None] = _quiet

    @classmethod
    def parse(cls, **given: Any) -> Options:
        """Accepts one value where a list is allowed, and sizes and pins as they are typed."""
        known = [option.name for option in fields(cls)]
        for name in given.keys() - known:
            raise UnusableInput(f"There is no option '{name}'.{suggestion(name, known)}")
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"skip", "keep", "imports", "rules"}:
            given[name] = as_tuple(given[name])
        if "max_growth" in given:
            given["max_growth"] = parse_size(given["max_growth"])
        if "device" in given:
            given["device"] = str(given["device"])
        if not isinstance(given.get("pin", {}), Mapping):
            given["pin"] = dict(map(_parse_pin, as_tuple(given["pin"])))
        if not isinstance(given.get("fuse", {}), Mapping):
            given["fuse"] = dict(map(_parse_group, as_tuple(given["fuse"])))
        return cls(**given)

    def __post_init__(self) -> None:
        _require_choice("target", self.target, TARGETS)
        _require_choice("weights", self.weights, WEIGHT_MODES)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise UnusableInput(f"--device takes cpu, cuda or cuda:N, not '{self.device}'.")

    def allowed_growth(self, weight_bytes: int) -> int:
        return max(MIB, weight_bytes // 50) if self.max_growth is None else self.max_growth

    def recorded(self) -> dict[str, Any]:
        """The options that shape the output program, as JSON."""
        return {
            "target": self.target,
            "exact": self.exact,
            "skip": sorted(self.skip),
            "keep": [pattern if isinstance(pattern, str) else "<predicate>" for pattern in self.keep],
            "max_growth": self.max_growth,
            "pin": dict(self.pin),
            "fuse": {kind: list(as_tuple(ops)) for kind, ops in self.fuse.items()},
        }


def as_tuple(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)


def _parse_pin(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"\s*(\S+?)\s*=\s*(\d+)\s*", text)
    if match is None:
        raise UnusableInput(f"--pin takes DIM=N, such as input_ids.1=128, not '{text}'.")
    return match[1], int(match[2])


def _parse_group(text: str) -> tuple[str, list[str]]:
    kind, _, listed = (part.strip() for part in text.partition("="))
    names = listed.replace(",", " ").split()
    if not kind or not names:
        raise UnusableInput(f"--fuse takes KIND=OP,OP, such as inductor=add,mul,tanh, not '{text}'.")
    return kind, names


def _require_choice(option: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise UnusableInput(f"--{option} takes {', '.join(choices)}, not '{given}'.{suggestion(given, choices)}")
