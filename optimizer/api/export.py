"""`export_function`, and how any failed export is reported."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frostfold.common.errors import FrostfoldError, UnusableInput, first_line, suggestion
from frostfold.common.options import StrPath
from frostfold.common.user_modules import import_file
from frostfold.files import staging
from frostfold.serialization import destination

_RETURNS = "(module, args), (module, args, kwargs) or (module, args, kwargs, dynamic_shapes)"


def export_function(file: StrPath, function: str, output: StrPath) -> Path:
    """Call a function of a Python file, and export the module that it returns, in eval mode, to a `.pt2`.

    After the module, it returns what `torch.export.export` takes: args, and optionally kwargs and dynamic shapes.
    """
    path = Path(output)
    destination.require_writable(path, "embedded", [])
    names = vars(import_file(Path(file)))
    if not callable(names.get(function)):
        raise UnusableInput(f"{file} has no function '{function}'.{suggestion(function, names)}")
    with naming_the_line():
        module, args, kwargs, shapes = _arguments(function, names[function]())
        program = torch.export.export(module.eval(), args, kwargs, dynamic_shapes=shapes)
    with staging.staged_files(path.parent, [path.name]) as drafts, naming_the_line():
        torch.export.save(program, drafts / path.name)
    return path


def _arguments(function: str, returned: Any) -> tuple[nn.Module, tuple[Any, ...], Any, Any]:
    if not (isinstance(returned, tuple) and 2 <= len(returned) <= 4 and isinstance(returned[0], nn.Module)):
        raise UnusableInput(f"{function} must return {_RETURNS}, not a {type(returned).__name__}.")
    args, kwargs, shapes = (*returned[1:], None, None)[:3]
    return returned[0], args if isinstance(args, tuple) else (args,), kwargs, shapes


@contextmanager
def naming_the_line() -> Iterator[None]:
    """Torch's error is pages long, and the line of the model that it could not trace is somewhere in the middle."""
    try:
        yield
    except FrostfoldError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_in_model(frame.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
        raise UnusableInput(f"The export fails{where}: {first_line(error)}") from error


def _is_in_model(filename: str) -> bool:
    tools = (
        Path(torch.__file__).parent,
        Path(__file__).parents[1],
        Path(traceback.__file__).with_name("contextlib.py"),
    )
    path = Path(filename)
    is_exporter = path.parts[-3:-1] == ("transformers", "exporters")
    return path.is_file() and "sympy" not in path.parts and not is_exporter and not any(map(path.is_relative_to, tools))
