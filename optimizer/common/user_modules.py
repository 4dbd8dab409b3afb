"""`--import`: runs the user's own modules, which register custom ops and output classes."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.options import as_tuple


def import_modules(names: Any) -> list[ModuleType]:
    """Each is a module name or a `.py` file. As with `python -m`, the current folder is searched too."""
    modules = []
    for name in as_tuple(names):
        folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        sys.path.insert(0, entry := str(folder.resolve()))
        try:
            modules.append(importlib.import_module(module))
        except Exception as error:
            raise UnusableInput(f"--import {name} failed: {first_line(error)}") from error
        finally:
            sys.path.remove(entry)
    return modules
