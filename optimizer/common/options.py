"""Every option, declared once: its default, how it is parsed, and its flag. `option_sets` says who takes which."""

# ruff: noqa: RUF009 (each of these calls returns a `dataclasses.field`)

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from frostfold.common.errors import UnusableInput, suggestion
from frostfold.common.given_inputs import GivenInputs, gather_inputs
from frostfold.common.sizes import MIB, parse_size

if TYPE_CHECKING:
    from torch.fx import Node

StrPath = str | os.PathLike[str]
#: What the help lists. The registries, which need torch and may hold more, decide what is accepted.
TARGETS = ("portable", "cpu", "cuda")
PRECISIONS = ("original", "int16", "bf16", "fp16", "int8-weights", "int8", "int4-weights", "auto")
OBSERVERS = ("minmax", "clipping")
WEIGHT_MODES = ("both", "embedded", "external")


@dataclass(frozen=True)
class Flag:
    """How an option is given on a command line."""

    name: str
    help: str
    metavar: str = ""
    type: type = str
    is_repeatable: bool = False
    choices: tuple[str, ...] = ()
    #: A flag of type `bool` takes no argument, and gives its option this value. Its `--no-` form gives the other.
    value_when_set: bool = True


def as_tuple(given: Any) -> tuple[Any, ...]:
    """One value stands for a list of one."""
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)


def require_choice(flag: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise UnusableInput(f"{flag} takes {', '.join(choices)}, not '{given}'.{suggestion(given, choices)}")


def _lower_case(given: object) -> str:
    return str(given).lower()


def _parse_pins(given: Any) -> dict[str, int]:
    if isinstance(given, Mapping):
        return dict(given)
    pins: dict[str, int] = {}
    for text in as_tuple(given):
        match = re.fullmatch(r"\s*(\S+?)\s*=\s*(\d+)\s*", str(text))
        if match is None:
            raise UnusableInput(f"--pin takes DIM=N, such as input_ids.1=128, not '{text}'.")
        dimension, size = match[1], int(match[2])
        if pins.setdefault(dimension, size) != size:
            raise UnusableInput(f"--pin sets {dimension} to both {pins[dimension]} and {size}.")
    return pins


def _parse_groups(given: Any) -> dict[str, list[str]]:
    if isinstance(given, Mapping):
        return {kind: list(as_tuple(ops)) for kind, ops in given.items()}
    groups: dict[str, list[str]] = {}
    for text in as_tuple(given):
        kind, _, listed = str(text).partition("=")
        names = listed.replace(",", " ").split()
        if not kind.strip() or not names:
            raise UnusableInput(f"--fuse takes KIND=OP,OP, such as inductor=add,mul,tanh, not '{text}'.")
        groups.setdefault(kind.strip(), []).extend(names)
    return groups


def _quiet(step: str) -> None:
    pass


def _option(default: Any, flag: Flag | None = None, parse: Callable[[Any], Any] | None = None) -> Any:
    return field(default_factory=lambda: default, metadata={"flag": flag, "parse": parse})


def _choice(name: str, choices: tuple[str, ...], help: str) -> Any:
    """The first choice is the default."""
    flag = Flag(name, f"{help}  [default: {choices[0]}]", "|".join(choices), choices=choices)
    return _option(choices[0], flag, _lower_case)


def _switch(name: str, help: str, *, default: bool = False) -> Any:
    return _option(default, Flag(name, help, type=bool, value_when_set=not default))


def _repeatable(name: str, metavar: str, help: str, parse: Callable[[Any], Any] = as_tuple) -> Any:
    return _option(parse(()), Flag(name, f"{help} Repeatable.", metavar, is_repeatable=True), parse)


@dataclass(frozen=True)
class Options:
    """The options of one run, parsed, and consistent with each other. Those that were not given have their defaults."""

    target: str = _choice("--target", TARGETS, "Whose kernels the program may use.")
    device: str = _option(
        "cpu", Flag("--device", "Where constants are evaluated.  [default: cpu]", "cpu|cuda[:N]"), _lower_case
    )
    weights: str = _choice("--weights", WEIGHT_MODES, "Store weights in the .pt2, in a .safetensors, or in both.")
    checkpoint: StrPath | Mapping[str, Any] | None = _option(
        None,
        Flag(
            "--checkpoint",
            "Fold these weights instead: a safetensors or torch.save file, or a model folder.",
            "FILE|DIR",
        ),
    )
    precision: str = _choice("--precision", PRECISIONS, "Of linear and conv layers. int8 and auto need --inputs.")
    max_error: float | None = _option(
        None,
        Flag(
            "--max-error",
            "The relative L2 error that a lower precision may cost.  [default: 0.02, or more for weights alone]",
            "E",
            float,
        ),
    )
    #: Whether `max_error` is the user's, and not the default of the precision.
    has_given_budget: bool = _option(False)
    #: None once it is known that the precision calibrates nothing.
    observer: str | None = _choice("--observer", OBSERVERS, "Which range of each input channel int8 evens out.")
    exact: bool = _switch("--exact", "Keep only rewrites whose results are bit-identical.")
    skip: tuple[str, ...] = _repeatable("--skip", "RULE", "Turn a rule off.")
    keep: tuple[str | Callable[[Node], bool], ...] = _repeatable(
        "--keep", "GLOB", "Leave matching weights, modules or nodes as they are."
    )
    max_growth: int | None = _option(
        None,
        Flag("--max-growth", "How much the weights may grow in all.  [default: 2%, or 1MiB if more]", "SIZE"),
        parse_size,
    )
    pin: Mapping[str, int] = _repeatable(
        "--pin", "DIM=N", "Fix a dynamic dimension, such as input_ids.1=128.", _parse_pins
    )
    fuse: Mapping[str, Collection[str]] = _repeatable(
        "--fuse", "KIND=OP,OP", "Gather these ops into groups of a kind.", _parse_groups
    )
    imports: tuple[str, ...] = _repeatable(
        "--import", "MODULE", "Import a module or .py file that registers custom ops."
    )
    trust_pickle: bool = _switch(
        "--trust-pickle", "Open pickled weights and inputs, which can run any code. For files you trust."
    )
    inputs: GivenInputs | None = _option(
        None,
        Flag(
            "--inputs",
            "Your own: a .safetensors, .npz, .npy or .pt file, or a folder. Repeatable.",
            "FILE|DIR",
            is_repeatable=True,
        ),
        gather_inputs,
    )
    verify: bool = _switch("--no-verify", "Do not compare the result with the original.", default=True)
    #: None leaves it to the run, which times a verified result unless that would be costly.
    bench: bool | None = _option(
        None,
        Flag("--bench/--no-bench", "Time the result beside the original.  [default: unless it is large]", type=bool),
    )
    check_graph: bool = _switch("--check-graph", "Check that the graph is well formed after each pass.")
    print_after: tuple[str, ...] = _repeatable("--print-after", "PASS", "Print the graph to stderr after this pass.")
    #: Receives the text of each graph that `print_after` asks for.
    printer: Callable[[str], None] | None = _option(None)
    #: Custom rules, to run beside frostfold's own.
    rules: tuple[Any, ...] = _option((), parse=as_tuple)
    #: Receives the name of each step as it starts.
    progress: Callable[[str], None] = _option(_quiet)

    @classmethod
    def parse(cls, **given: Any) -> Options:
        """Takes values as people type them. None stands for the default."""
        parsers = {option.name: option.metadata["parse"] for option in fields(cls)}
        parsed = {}
        for name, value in given.items():
            if name not in parsers:
                raise UnusableInput(f"There is no option '{name}'.{suggestion(name, parsers)}")
            if value is not None:
                parsed[name] = parsers[name](value) if parsers[name] else value
        return cls(**parsed)

    def __post_init__(self) -> None:
        require_choice("--weights", self.weights, WEIGHT_MODES)
        if self.observer is not None:
            require_choice("--observer", self.observer, OBSERVERS)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise UnusableInput(f"--device takes cpu, cuda or cuda:N, not '{self.device}'.")
        require_budget(self.max_error, self.exact)
        if self.lowers_precision and self.exact:
            raise UnusableInput(f"--exact keeps every bit, and --precision {self.precision} does not.")
        if self.max_error is not None and not self.lowers_precision:
            raise UnusableInput("--max-error is the budget of a lower precision. Pass --precision auto with it.")
        if self.print_after and self.printer is None:
            raise UnusableInput("The library prints nothing itself, so print_after needs a printer, such as print.")

    @property
    def lowers_precision(self) -> bool:
        return self.precision != "original"

    @property
    def steers_folding(self) -> bool:
        """Whether any option is set that bears on the plan."""
        passive, defaults = ("imports", "trust_pickle", "progress", "printer", "verify", "bench", "weights"), Options()
        return any(not self.agrees_with(defaults, each.name) for each in fields(self) if each.name not in passive)

    def agrees_with(self, other: Options, name: str) -> bool:
        own, others = getattr(self, name), getattr(other, name)
        # Tensors in `inputs` or `checkpoint` would compare element by element.
        return own is others if own is None or others is None else bool(own == others)

    def allowed_growth(self, weight_bytes: int) -> int:
        return max(MIB, weight_bytes // 50) if self.max_growth is None else self.max_growth

    def recorded(self) -> dict[str, Any]:
        """The options that shape the output program, as JSON."""
        lowering = {"precision": self.precision, "max_error": self.max_error, "observer": self.observer}
        return {
            "target": self.target,
            **{name: value for name, value in lowering.items() if self.lowers_precision and value is not None},
            "exact": self.exact,
            "skip": sorted(self.skip),
            "keep": [pattern if isinstance(pattern, str) else "<predicate>" for pattern in self.keep],
            "max_growth": self.max_growth,
            "pin": dict(self.pin),
            "fuse": {kind: list(ops) for kind, ops in self.fuse.items()},
        }


def require_budget(max_error: float | None, exact: bool) -> None:
    if max_error is not None and not (isinstance(max_error, (int, float)) and 0 < max_error < math.inf):
        raise UnusableInput(f"--max-error takes a number above zero, such as 0.02, not '{max_error}'.")
    if max_error is not None and exact:
        raise UnusableInput("--exact allows no error, and --max-error allows some.")


def flags_of(option_set: type) -> dict[str, Flag]:
    """The flag of each option in one of `option_sets` that has one, by the option's name."""
    taken = (option for option in fields(Options) if option.name in option_set.__annotations__)
    return {option.name: option.metadata["flag"] for option in taken if option.metadata["flag"]}
