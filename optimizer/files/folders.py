"""Writes a model's folder, whose files take their names only when all of them are whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frostfold.common.errors import UnusableInput
from frostfold.files import manifest, staging

# What a model's own repository keeps its weights in, and the programs.
_NOT_CARRIED_OVER = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf", ".pt2")


def require_writable(folder: Path, source: Path | None = None) -> None:
    if folder.is_file() or folder.suffix == ".pt2":
        raise UnusableInput(f"This model is written as a folder. Give -o the name of one, not {folder}.")
    if source is not None and folder.resolve().is_relative_to(source.resolve()):
        raise UnusableInput(f"{folder} is the input, or is inside it. Choose another name for the output.")
    if folder.is_dir() and not (folder / manifest.NAME).exists() and visible_files(folder):
        raise UnusableInput(f"{folder} has files in it, and no {manifest.NAME}. Choose another folder with -o.")
    _earlier_files(folder)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields the folder to write in, which must get a manifest. What an earlier export left in `folder` goes."""
    names = [manifest.NAME]
    with staging.staged_files(folder, names, outdated=_earlier_files(folder), create=True) as drafts:
        yield drafts
        files = [name for name in visible_files(drafts) if name != manifest.NAME]
        (drafts / manifest.NAME).write_text(manifest.read_manifest(drafts).listing(files), encoding="utf-8")
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        names += files


def _earlier_files(folder: Path) -> list[str]:
    if not (folder / manifest.NAME).exists():
        return []
    earlier = manifest.read_manifest(folder)
    return [*earlier.written, *(path.name for path in earlier.programs.values())]


def copy_companions(source: Path, target: Path) -> None:
    """The manifest, the configs, the tokenizer and the like: all but programs and checkpoints."""
    for name in visible_files(source):
        if "/" in name or not name.removesuffix(".index.json").endswith(_NOT_CARRIED_OVER):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)


def visible_files(folder: Path) -> list[str]:
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)]
