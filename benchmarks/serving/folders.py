"""The folders that the benchmark serves, each made once."""

from pathlib import Path
from typing import Any

import frostfold
from frostfold.files import manifest


def exported(name: str, folder: Path) -> Path:
    path = folder / f"{Path(name).name}.exported"
    if not (path / manifest.NAME).exists():
        frostfold.hf.export(name, path)
    return path


def optimized(name: str, folder: Path, variant: str = "fp32", **options: Any) -> Path:
    path = folder / f"{Path(name).name}.{variant}"
    if not (path / manifest.NAME).exists():
        frostfold.optimize(exported(name, folder), path, weights="external", **options)
    return path
