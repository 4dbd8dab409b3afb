"""The flags that several commands share, and the one place where a command gets those of the library's options."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import frostfold

Command = Callable[..., None]

Model = Annotated[Path, Argument(metavar="MODEL", help="A .pt2 file, or an exported folder.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the report.")]
Quiet = Annotated[bool, Option("-q", "--quiet", help="Print only warnings, failures and errors.")]
NoProgress = Annotated[bool, Option("-q", "--quiet", help="Show no progress.")]
All = Annotated[bool, Option("--all", help="Shorten nothing.")]
Reports = Annotated[
    list[Path] | None, Option("--report", metavar="FILE", help="Also write a .json, .md or .html report. Repeatable.")
]


def _option(flag: frostfold.Flag) -> Any:
    """The library checks a choice, and suggests one. The shell completes it."""
    complete = (lambda: list(flag.choices)) if flag.choices else None
    return Option(flag.name, metavar=flag.metavar or None, help=flag.help, autocompletion=complete)


# For the commands whose function names its options one by one.
_FLAGS = frostfold.flags_of(frostfold.OptimizeOptions)
Imports = Annotated[list[str] | None, _option(_FLAGS["imports"])]
TrustPickle = Annotated[bool, _option(_FLAGS["trust_pickle"])]
Inputs = Annotated[list[Path] | None, _option(_FLAGS["inputs"])]


def taking(option_set: type) -> Callable[[Command], Command]:
    """Gives a command the flags of these options. Its `**options` then receives those that the user typed."""
    flags = frostfold.flags_of(option_set)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            options: dict[str, Any] = {}
            for name, flag in flags.items():
                if (value := given.pop(name)) is not None:
                    options[name] = value == flag.value_when_set if flag.type is bool else value
            if "print_after" in options:
                options["printer"] = partial(print, file=sys.stderr)
            command(**given, **options)

        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(name, flag) for name, flag in flags.items()]
        positional = [parameter for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]
        parameters = [*positional, *added, *own[len(positional) :]]
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(name: str, flag: frostfold.Flag) -> inspect.Parameter:
    value_type: Any = list[str] if flag.is_repeatable else flag.type
    annotation = Annotated[value_type | None, _option(flag)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
