"""The options of `optimize`, checked once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from frostfold.common.errors import UnusableInput, suggestion
from frostfold.common.sizes import MIB, parse_size

if TYPE_CHECKING:
    from torch.fx import Node

StrPath = str | os.PathLike[str]
TARGETS = ("portable", "cpu", "cuda")
PRECISIONS = ("original", "bf16", "fp16", "int8", "auto")
OBSERVERS = ("minmax", "clipping")
DEFAULT_MAX_ERROR = 0.02
WEIGHT_MODES = ("both", "embedded", "external")


def _quiet(step: str) -> None:
    pass


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name; `imports` is `--import`."""

    target: str = "portable"
    device: str = "cpu"
    weights: str = "both"
    precision: str = "original"
    max_error: float | None = None
    observer: str = "minmax"
    exact: bool = False
    skip: tuple[str, ...] = ()
    keep: tuple[str | Callable[[Node], bool], ...] = ()
    max_growth: int | None = None
    pin: Mapping[str, int] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    trust_pickle: bool = False
    inputs: StrPath | None = None
    checkpoint: StrPath | None = None
    fuse: Mapping[str, Collection[str]] = field(default_factory=dict)
    rules: tuple[Any, ...] = ()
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
        _require_choice("precision", self.precision, PRECISIONS)
        _require_choice("observer", self.observer, OBSERVERS)
        require_budget(self.max_error, self.exact)
        if self.lowers_precision and self.exact:
            raise UnusableInput(f"--exact keeps every bit, and --precision {self.precision} does not.")
        if self.max_error is not None and not self.lowers_precision:
            raise UnusableInput("--max-error is the budget of a lower precision. Pass --precision auto with it.")
        if self.observer != OBSERVERS[0] and not self.needs_calibration:
            raise UnusableInput("--observer serves --precision int8 and auto.")

    @property
    def lowers_precision(self) -> bool:
        return self.precision != "original"

    @property
    def needs_calibration(self) -> bool:
        return self.precision in ("int8", "auto")

    @property
    def budget(self) -> float:
        return DEFAULT_MAX_ERROR if self.max_error is None else self.max_error

    def allowed_growth(self, weight_bytes: int) -> int:
        return max(MIB, weight_bytes // 50) if self.max_growth is None else self.max_growth

    def recorded(self) -> dict[str, Any]:
        """The options that shape the output program, as JSON."""
        lower = {"precision": self.precision, "max_error": self.budget} if self.lowers_precision else {}
        return {
            "target": self.target,
            **lower,
            **({"observer": self.observer} if self.needs_calibration else {}),
            "exact": self.exact,
            "skip": sorted(self.skip),
            "keep": [pattern if isinstance(pattern, str) else "<predicate>" for pattern in self.keep],
            "max_growth": self.max_growth,
            "pin": dict(self.pin),
            "fuse": {kind: list(as_tuple(ops)) for kind, ops in self.fuse.items()},
        }


def require_budget(max_error: float | None, exact: bool) -> None:
    if max_error is not None and not (isinstance(max_error, (int, float)) and 0 < max_error < math.inf):
        raise UnusableInput(f"--max-error takes a number above zero, such as 0.02, not '{max_error}'.")
    if max_error is not None and exact:
        raise UnusableInput("--exact allows no error, and --max-error allows some.")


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
