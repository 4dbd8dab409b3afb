"""Runs the user's own modules, which register custom ops and output classes, or build a model to export."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.options import as_tuple


def import_modules(names: Any) -> list[ModuleType]:
    """Each is a module name or a `.py` file. As with `python -m`, the current folder is searched too."""
    return [import_file(Path(name)) if name.endswith(".py") else _import(name, Path()) for name in as_tuple(names)]


def import_file(file: Path) -> ModuleType:
    """Python returns any module that it already has under the file's name, without a look at the file."""
    if not file.is_file():
        raise UnusableInput(f"There is no file {file}.")
    module = _import(file.stem, file.parent)
    origin = getattr(module, "__file__", None)
    if origin is None or Path(origin).resolve() != file.resolve():
        raise UnusableInput(f"Cannot import {file}: another module is called '{file.stem}'. Rename the file.")
    return module


def _import(name: str, folder: Path) -> ModuleType:
    sys.path.insert(0, entry := str(folder.resolve()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise UnusableInput(f"Importing {name} failed: {first_line(error)}") from error
    finally:
        sys.path.remove(entry)
