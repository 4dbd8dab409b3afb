"""Outputs are made in a hidden folder beside their destination, and take their names only when they are whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from frostfold.archive import layout, sidecar
from frostfold.errors import UnusableInput


def output_files(output: Path, mode: str) -> list[Path]:
    """In the order in which they are moved into place: the program, which vouches for its weights, comes last."""
    return [output] if mode == "embedded" else [layout.weights_path(output), output]


def require_writable(output: Path, mode: str, inputs: Iterable[Path]) -> None:
    """Nothing that the user cannot make again is ever overwritten."""
    if not output.parent.is_dir():
        raise UnusableInput(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.is_dir():
        raise UnusableInput(f"{output} is a folder. Give -o the name of a .pt2 file.")
    if output.suffix != ".pt2":
        raise UnusableInput(f"The output must be named *.pt2, as torch.export.load expects, not {output.name}.")
    require_apart(output_files(output, mode), inputs)
    weights = layout.weights_path(output)
    if mode != "embedded" and weights.exists() and not sidecar.is_ours(weights):
        raise UnusableInput(
            f"{weights} exists and frostfold did not write it. Move it, or choose another name with -o."
        )


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    for output, source in product(outputs, inputs):
        if source.exists() and output.exists() and output.samefile(source):
            raise UnusableInput(f"{output} is the input. Choose another name with -o.")


@contextmanager
def staged(output: Path, mode: str) -> Iterator[Path]:
    """Yields the path to write the program to."""
    with staged_files(output.parent, [file.name for file in output_files(output, mode)]) as drafts:
        yield drafts / output.name


@contextmanager
def staged_files(folder: Path, names: list[str], *, create: bool = False) -> Iterator[Path]:
    """Yields the folder to write these files in. If the block raises, nothing is left and nothing is replaced."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".frostfold-", dir=folder) as drafts:
            yield Path(drafts)
            for name in names:
                with Path(drafts, name).open("rb+") as file:
                    os.fsync(file)
            for name in names:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise UnusableInput(f"Cannot write {folder / names[-1]}: {error.strerror}.") from error
