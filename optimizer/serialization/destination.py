"""Which files an output consists of. It never replaces an input, or weights that frostfold did not write."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path

from frostfold.common.errors import UnusableInput
from frostfold.files import layout, models
from frostfold.files.container import open_archive
from frostfold.serialization import sidecar


def output_files(output: Path, mode: str) -> list[Path]:
    return [output] if mode == "embedded" else [output, layout.weights_path(output)]


def require_writable(output: Path, mode: str, inputs: Iterable[Path]) -> None:
    if not output.parent.is_dir():
        raise UnusableInput(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.is_dir():
        raise UnusableInput(f"{output} is a folder. Give -o the name of a .pt2 file.")
    if output.suffix != ".pt2":
        raise UnusableInput(f"The output must be named *.pt2, as torch.export.load expects, not {output.name}.")
    require_apart(output_files(output, mode), inputs)
    weights = layout.weights_path(output)
    if mode != "embedded" and weights.exists() and sidecar.pairing_of(weights) is None:
        raise UnusableInput(
            f"{weights} exists and frostfold did not write it. Move it, or choose another name with -o."
        )


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    if clash := _first_clash(outputs, inputs):
        raise UnusableInput(f"{clash} is the input. Choose another name for the output.")


def _first_clash(outputs: Iterable[Path], inputs: Iterable[Path]) -> Path | None:
    pairs = product(filter(Path.exists, outputs), filter(Path.exists, inputs))
    return next((output for output, source in pairs if output.samefile(source)), None)


def weights_of(file: Path) -> list[Path]:
    """The safetensors file that was written together with an archive, if there is one."""
    with suppress(UnusableInput), open_archive(next(iter(models.programs(file).values()))) as archive:
        pairing = sidecar.pairing_of(archive.weights_path)
        return [archive.weights_path] if pairing and archive.provenance.weights_checksum == pairing else []
    return []


def outdated_files(output: Path, mode: str, inputs: Collection[Path]) -> list[Path]:
    """The weights of the program that is replaced, which would otherwise pass for those of the new one."""
    # The other programs of a folder still need a file that they share.
    weights = [file for file in weights_of(output) if mode == "embedded" and file == layout.weights_path(output)]
    return [] if _first_clash(weights, inputs) else weights
