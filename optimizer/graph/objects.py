"""Arguments of custom ops that are not tensors, kept as pickles until a run needs them."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch

from frostfold.common.errors import UnusableInput, first_line

_SCRIPT_OBJECT, _OPAQUE_OBJECT = "custom_obj_", "opaque_obj_"


@dataclass(frozen=True)
class PickledObject:
    """An argument of custom ops that is not a tensor. It may have state, so each run opens one of its own."""

    prefix: str  # of its member's name, by which torch tells the two kinds apart
    content: bytes

    @classmethod
    def of(cls, value: Any) -> "PickledObject":
        if isinstance(value, torch.ScriptObject):
            return cls(_SCRIPT_OBJECT, torch._C._pickle_save(value))
        return cls(_OPAQUE_OBJECT, pickle.dumps(value))

    @classmethod
    def in_member(cls, member: str, content: memoryview) -> "PickledObject":
        return cls(_SCRIPT_OBJECT if _SCRIPT_OBJECT in member else _OPAQUE_OBJECT, bytes(content))

    def open(self) -> Any:
        unpickle = pickle.loads if self.prefix == _OPAQUE_OBJECT else torch._C._pickle_load_obj
        try:
            return unpickle(self.content)
        except Exception as error:
            raise cannot_unpickle(error) from error


def cannot_unpickle(error: Exception) -> UnusableInput:
    cure = "Install the package that made it, or pass --import with the module that defines it."
    if isinstance(error, ModuleNotFoundError) and error.name:
        cure = f"Install {error.name}, or pass --import with the path of {error.name}.py."
    return UnusableInput(f"A pickled object cannot be opened: {first_line(error)}. {cure}")
