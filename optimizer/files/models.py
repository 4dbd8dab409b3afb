"""A model is one program or several: an archive's, or a folder's. Each has a path. Does not import torch."""

from contextlib import suppress
from pathlib import Path

from frostfold.common.errors import UnusableInput
from frostfold.common.options import StrPath
from frostfold.files import manifest
from frostfold.files.container import locate, open_archive


def programs(path: StrPath) -> dict[str, Path]:
    """The path of each program, by name. In an archive of several that is `ARCHIVE/NAME`, which every call takes."""
    path = Path(path)
    if path.is_dir():
        return manifest.read_manifest(path).programs
    with open_archive(path) as archive:
        if archive.is_ambiguous:
            return {name: path / name for name in archive.models}
        return {archive.model: path}


def matching_programs(*paths: StrPath) -> dict[str, list[Path]]:
    """The programs of several models, side by side by name. Single programs match whatever they are called."""
    first, *others = models = list(map(programs, paths))
    if all(len(model) == 1 for model in models):
        return {name: [path for model in models for path in model.values()] for name in first}
    for path, other in zip(paths[1:], others, strict=True):
        if other.keys() != first.keys():
            raise UnusableInput(f"{paths[0]} holds {', '.join(first)}, and {path} holds {', '.join(other)}.")
    return {name: [model[name] for model in models] for name in first}


def path_for(path: StrPath, program: str) -> Path:
    """Where a file goes that each of several programs gets: `report.html` becomes `report.decode.html`."""
    path = Path(path)
    return path.with_name(f"{path.stem}.{program}{path.suffix}")


def siblings(path: Path) -> list[Path]:
    """The other programs of the model that this program belongs to."""
    file, name = locate(path)
    if name is not None:
        return [other for other in programs(file).values() if other != path]
    with suppress(UnusableInput):  # a file need not be in an exported folder
        listed = manifest.read_manifest(file.parent).programs.values()
        return [other for other in listed if other != file] if file in listed else []
    return []
