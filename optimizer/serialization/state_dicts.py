"""Reads a checkpoint, as people save one, into a state dict. Nothing in it runs as code."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from frostfold.common.errors import UnusableInput, first_line
from frostfold.files.wrong_file import Kind, kind_of, mistaken_for

#: What a folder's checkpoint is called. The first pattern that matches decides.
_PATTERNS = (
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("*.bin.index.json",),
    ("*model*.bin",),
    ("*.ckpt", "*.pt", "*.pth"),
)
_HOW_TO_SAVE = "Give the weights as a safetensors file, or save them with torch.save(model.state_dict(), path)."
_HOW_TO_MERGE = "Merge it into its base model with merge_and_unload(), and save that."


def read_state_dict(checkpoint: Any) -> dict[str, Any]:
    """From a path or a mapping. Tensors in files are memory-mapped, unless the format is older than torch 1.6."""
    if not isinstance(checkpoint, (str, PathLike)):
        return _state_dict_in(checkpoint, "The checkpoint")
    tensors: dict[str, Any] = {}
    for file in _weight_files(_main_file(Path(checkpoint))):
        tensors |= _state_dict_in(_load(file), str(file))
    return tensors


def checkpoint_files(checkpoint: Any) -> list[Path]:
    """Every file that `read_state_dict` reads."""
    if not isinstance(checkpoint, (str, PathLike)):
        return []
    main = _main_file(Path(checkpoint))
    return list(dict.fromkeys([main, *_weight_files(main)]))


def _main_file(path: Path) -> Path:
    """The file that holds the weights, or lists their shards."""
    if path.stem == "adapter_model" or any(path.glob("adapter_model.*")):
        raise UnusableInput(f"{path} is a PEFT adapter, which holds only changes to the weights. {_HOW_TO_MERGE}")
    return _find_in(path) if path.is_dir() else path


def _find_in(folder: Path) -> Path:
    for patterns in _PATTERNS:
        # The Trainer saves its own state beside the weights, and macOS leaves hidden companions of files.
        found = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
        found = [file for file in found if not file.name.startswith((".", "optimizer", "scheduler", "rng_state"))]
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise UnusableInput(f"{folder} holds {names}. Give --checkpoint the one file to use.")
        if found:
            return found[0]
    if any(folder.glob("*.distcp")):
        raise UnusableInput(f"{folder} is a distributed checkpoint. Convert it with torch's dcp_to_torch_save.")
    raise UnusableInput(f"{folder} holds no .safetensors, .bin, .ckpt, .pt or .pth file of weights. {_HOW_TO_SAVE}")


def _weight_files(main: Path) -> list[Path]:
    if _kind(main) is not Kind.JSON:
        return [main]
    try:
        return [main.with_name(shard) for shard in sorted(set(json.loads(main.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UnusableInput(f"{main} is a JSON file, but no index of a checkpoint's shards. Give its folder.") from None


def _kind(file: Path) -> Kind:
    try:
        return kind_of(file)
    except OSError as error:
        raise UnusableInput(f"Cannot read {file}: {error.strerror}.") from None


def _load(file: Path) -> Any:
    kind = _kind(file)
    if kind is Kind.SAFETENSORS:
        try:
            with safe_open(file, "pt") as opened:
                return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, ValueError) as error:
            raise UnusableInput(f"Cannot read {file} as a safetensors checkpoint: {first_line(error)}") from error
    if kind in (Kind.TORCH_SAVE, Kind.PICKLE):
        try:
            return _unpickle(file) if kind is Kind.TORCH_SAVE else torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UnusableInput(f"{file} holds pickled objects that could run code. {_HOW_TO_SAVE}") from error
        except Exception as error:
            raise UnusableInput(f"Cannot read {file} as a torch.save checkpoint: {first_line(error)}") from error
    raise UnusableInput(f"{file} {mistaken_for(kind, 'a checkpoint', _HOW_TO_SAVE)}")


def _unpickle(file: Path) -> Any:
    """A trainer stores objects of its own beside the weights. They are read as inert stand-ins, and never imported."""
    with zipfile.ZipFile(file) as archive:
        can_map = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
        return torch.load(file, "cpu", weights_only=True, mmap=can_map)


def _stand_in(name: str) -> type:
    """Its instances are `OrderedDict`s, the one type that torch's loader gives both items and attributes."""

    def new(*_: Any) -> Any:
        instance: Any = OrderedDict()
        instance.stands_in_for = name
        return instance

    return type("StandIn", (), {"__new__": new})


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module) or (hasattr(value, "stands_in_for") and hasattr(value, "_modules"))


def _state_dict_in(content: Any, label: str) -> dict[str, Any]:
    """The content itself, or the state dict that a training loop has put in it beside its other things."""
    if _is_module(content):
        raise UnusableInput(f"{label} is a whole module, not its weights. Use its state_dict().")
    if not isinstance(content, Mapping):
        raise UnusableInput(f"{label} is a {type(content).__name__}, not a state dict.")
    nested = {key: value for key, value in content.items() if _is_state_dict(value) and not is_extra_state(key)}
    if "state_dict" in nested:
        content = nested["state_dict"]
    elif len(nested) == 1:
        (content,) = nested.values()
    elif nested:
        keys = ", ".join(map(repr, nested))
        raise UnusableInput(f"{label} holds several state dicts ({keys}). Pass the one to use, or save it alone.")
    for key, value in content.items():
        if _is_module(value):
            raise UnusableInput(f"{label} holds a whole module under {key!r}, not its weights. Use its state_dict().")
    tensors = {str(key): value for key, value in content.items()}
    if tensors and all("lora_" in key for key in tensors):
        raise UnusableInput(f"{label} is a LoRA adapter, which holds only changes to the weights. {_HOW_TO_MERGE}")
    return tensors


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    entries = [entry for key, entry in value.items() if not is_extra_state(key)]
    return bool(entries) and all(isinstance(entry, Tensor) for entry in entries)


def is_extra_state(key: Any) -> bool:
    """What `get_extra_state` returns is in a module's state dict, but is no weight."""
    return str(key).rpartition(".")[2] == "_extra_state"
