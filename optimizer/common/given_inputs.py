"""The user's own inputs for a program, in a form that can be read any number of times."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from frostfold.common.errors import UnusableInput

SUFFIXES = (".safetensors", ".npz", ".npy", ".pt", ".pth")
_MOST_CALLS = 100_000


@dataclass(frozen=True, eq=False)
class GivenInputs:
    """Paths, and copies of calls that were in memory. There is at least one, and none has met a program yet.

    A call is a dict by input name, a tuple or list of positional arguments, or a single tensor or array.
    """

    sources: tuple[Any, ...]

    @property
    def files(self) -> list[Path]:
        """Every file that will be read."""
        return [file for source in self.sources if isinstance(source, Path) for file in files_at(source)]


#: What `inputs=` takes: a file, a folder, one call, or any iterable of these.
Inputs = GivenInputs | str | PathLike[str] | Mapping[str, Any] | Iterable[Any]


def gather_inputs(given: Inputs | None) -> GivenInputs | None:
    """Use up `given`, which may be a generator. Gathering the result again changes nothing."""
    if given is None or isinstance(given, GivenInputs):
        return given
    if isinstance(given, bytes) or not isinstance(given, (PathLike, Iterable)):
        raise UnusableInput(
            f"--inputs takes files, folders, a dict of tensors or an iterable of calls, not {type(given).__name__}."
        )
    items: Any = [given] if _is_one_source(given) else islice(given, _MOST_CALLS + 1)  # type: ignore[arg-type]
    sources = tuple(Path(item) if isinstance(item, (str, PathLike)) else _snapshot(item) for item in items)
    if not sources:
        raise UnusableInput("--inputs holds no call. If it is a generator, it may have been used up.")
    if len(sources) > _MOST_CALLS:
        raise UnusableInput(f"--inputs holds over {_MOST_CALLS:,} calls. Pass a sample of them.")
    return GivenInputs(sources)


def files_at(path: Path) -> list[Path]:
    """The path itself, or the input files in a folder. Hidden ones, such as macOS leaves behind, do not count."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith("."))


def is_array(value: object) -> bool:
    """Whether it is a tensor or a NumPy array, told without importing either library."""
    return hasattr(value, "__array__") and hasattr(value, "dtype")


def _is_one_source(given: object) -> bool:
    """A tuple with a tensor in it is the arguments of one call, as it is for `torch.export.export`."""
    is_arguments = isinstance(given, tuple) and any(map(is_array, given))
    return is_arguments or is_array(given) or isinstance(given, (str, PathLike, Mapping))


def _snapshot(value: Any) -> Any:
    """A copy, since a generator may fill the same buffer for every call."""
    if hasattr(value, "detach"):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {name: _snapshot(item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_snapshot, value))
    return copy.copy(value) if is_array(value) else value
