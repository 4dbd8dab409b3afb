"""The options that each entry point takes, as types for `**options: Unpack[...]`. Every other option is refused."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

from frostfold.common.errors import UnusableInput
from frostfold.common.given_inputs import Inputs
from frostfold.common.options import Options, StrPath

if TYPE_CHECKING:
    import torch
    from torch.fx import Node

Value = TypeVar("Value")
OneOrMore: TypeAlias = Value | Iterable[Value] | None


class ReadOptions(TypedDict, total=False):
    """What it takes to open a file."""

    imports: OneOrMore[str]
    trust_pickle: bool


class _Folding(ReadOptions, total=False):
    device: str | torch.device
    exact: bool
    skip: OneOrMore[str]
    keep: OneOrMore[str | Callable[[Node], bool]]
    max_growth: int | str | None
    pin: Mapping[str, int] | OneOrMore[str]
    #: Each is a `frostfold.extend.Rule`.
    rules: OneOrMore[Any]
    check_graph: bool
    print_after: OneOrMore[str]
    printer: Callable[[str], None] | None
    progress: Callable[[str], None] | None


class _Target(TypedDict, total=False):
    target: str


class _Checkpoint(TypedDict, total=False):
    checkpoint: StrPath | Mapping[str, Any] | None


class _Groups(TypedDict, total=False):
    fuse: Mapping[str, Collection[str]] | OneOrMore[str]


class _Precision(TypedDict, total=False):
    precision: str
    max_error: float | None
    observer: str


class _Inputs(TypedDict, total=False):
    inputs: Inputs | None


class _Verify(TypedDict, total=False):
    verify: bool


class _Weights(TypedDict, total=False):
    weights: str


class OptimizeOptions(_Folding, _Target, _Checkpoint, _Groups, _Precision, _Inputs, _Verify, _Weights, total=False):
    """Every option."""

    bench: bool | None


class PreviewOptions(_Folding, _Target, _Checkpoint, _Groups, _Precision, _Inputs):
    """Nothing is written or verified."""


class WhyOptions(PreviewOptions):
    """Those of the preview that is explained."""


class CheckOptions(_Folding, _Target, _Checkpoint):
    """Those that `frozen` is judged under."""


class ObserveOptions(_Folding, _Target, _Checkpoint, _Groups, _Precision, _Verify, _Weights):
    """Inputs go to `calibrate` and `convert`."""


class SplitOptions(_Folding, _Checkpoint, _Groups, _Inputs, _Verify):
    """The halves must hold for any weights, so they are portable and in the original precision."""


class FreezeOptions(_Folding, _Target, _Groups, _Inputs, _Verify):
    """The weights are the module's own, and no file is written."""


_ONE_SET_OF_WEIGHTS = "A lower precision is judged on one set of weights, when they are optimized. Use optimize."
#: Why an entry point may lack an option, and what to do instead.
_REASONS = {
    "target": "Its programs are portable, since kernels are chosen for the layout of given weights.",
    "checkpoint": "Load the weights into the module first, or give them to refold.",
    "precision": _ONE_SET_OF_WEIGHTS,
    "max_error": _ONE_SET_OF_WEIGHTS,
    "observer": _ONE_SET_OF_WEIGHTS,
    "weights": "Only optimize writes weights to a file of their own.",
    "inputs": "Inputs serve calibration and verification. After observe, they go to calibrate and convert.",
    "verify": "It verifies nothing.",
    "bench": "Only optimize times its result. Call bench on the file.",
}


def parse_options(given: Mapping[str, Any], option_set: type) -> Options:
    """An option outside `option_set` is refused, unless it asks for what the entry point does anyway."""
    options = Options.parse(**given)
    anyway = Options(weights="embedded", verify=False, bench=False)
    for name, value in given.items():
        if value is not None and name not in option_set.__annotations__ and not options.agrees_with(anyway, name):
            entry_point = option_set.__name__.removesuffix("Options").lower()
            raise UnusableInput(f"{entry_point} cannot honour the option '{name}'. {_REASONS.get(name, '')}".strip())
    return options if "verify" in option_set.__annotations__ else replace(options, verify=False)
