"""`frostfold.hf.recording`: real calls of a folder's programs, as `--inputs` takes them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostfold.common.errors import UnusableInput
from frostfold.common.options import StrPath
from frostfold.hf.cache import PARTS
from frostfold.hf.stages import StepNames


@contextmanager
def recording(model: Any, folder: StrPath) -> Iterator[Any]:
    """Meanwhile, each call of a program of this loaded model is added to `folder/PROGRAM`. Yields the model."""
    if not hasattr(model, "exported_programs"):
        raise UnusableInput(f"Only a model from frostfold.hf.load can be recorded, not a {type(model).__name__}.")
    with ExitStack() as hooks:
        for name, program in model.exported_programs.items():
            save = partial(_save, Path(folder, name), StepNames.of(model.config))
            hooks.enter_context(program.register_forward_pre_hook(save, with_kwargs=True))
        yield model


def _save(folder: Path, names: StepNames, _: Any, __: Any, inputs: dict[str, Any]) -> None:
    stores = {part: inputs[part] for part in PARTS if part in inputs}
    call = tree_map_only(Tensor, _compact, {name: value for name, value in inputs.items() if name not in stores})
    if stores:
        lengths = inputs[names.mask].shape[1], inputs[names.ids].shape[1]
        call |= tree_map_only(Tensor, partial(_filled_part, *lengths), stores)
    folder.mkdir(parents=True, exist_ok=True)
    last = max((int(file.stem) for file in folder.glob("*.pt") if file.stem.isdecimal()), default=0)
    torch.save(call, folder / f"{last + 1:05}.pt")


def _compact(tensor: Tensor) -> Tensor:
    """Torch would save all of a view's storage."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _filled_part(length: int, new_tokens: int, store: Tensor) -> Tensor:
    """The rest of a store is uninitialized memory. Zeros give the least room that a program takes."""
    return torch.nn.functional.pad(store.narrow(3, 0, length - new_tokens), (0, 0, 0, new_tokens + 1))
