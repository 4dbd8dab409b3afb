"""`frostfold.hf.load`: the model's own class without its weights, whose `forward` runs the exported programs."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers.utils import TransformersKwargs

from frostfold.api.load import load_all
from frostfold.common.errors import UnusableInput, first_line
from frostfold.common.options import StrPath
from frostfold.files import manifest
from frostfold.hf.programs import Component, CopyingDecoder, Decoder
from frostfold.runtime.startup import EngineChoice


def load(path: StrPath, *, engine: EngineChoice = "auto") -> Any:
    """Open an exported folder as a transformers model, for `pipeline`, `generate` and plain calls."""
    folder = Path(path)
    if not folder.is_dir():
        raise UnusableInput(f"{folder} is not a folder. Make one with 'frostfold export', or use frostfold.load.")
    entries = manifest.read_manifest(folder).document["components"]
    model = _without_weights(folder, entries)  # first, since that imports the classes of the outputs
    _require_known_programs(folder, entries, model)
    modules = load_all(folder, engine=engine)
    components = {name: Component(module, entries[name]["metadata"]) for name, module in modules.items()}
    if "model" in components:
        _replace_forward(model, lambda given, _: components["model"](given))
    else:
        decoder = Decoder if "keys" in components["decode"].inputs else CopyingDecoder
        _replace_forward(model, decoder(components, model.config))
    if "encoder" in components:
        _replace_forward(model.get_encoder(), lambda given, _: components["encoder"](given))
    # As the first submodules, they refuse a move to another device or dtype before anything has moved.
    model._modules = {"exported_programs": nn.ModuleDict(modules), **model._modules}
    # `generate` asks for the device at every token, which is that of the first parameter that it finds.
    model.placement = nn.Parameter(torch.empty(0, dtype=model.dtype), requires_grad=False)
    model.register_state_dict_pre_hook(_refuse_state_dict)
    return model


def model_class(architecture: object, cure: str = "") -> Any:
    found = getattr(transformers, str(architecture), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UnusableInput(f"transformers has no model class called {architecture}. {cure}".strip())
    return found


def _without_weights(folder: Path, entries: dict[str, Any]) -> Any:
    """Each weight is an empty tensor, which gives the model its `device` and `dtype`."""
    architecture = entries.get("model", entries.get("decode", {})).get("metadata", {}).get("architecture")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = model_class(architecture)._from_config(config)
        if (folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        raise UnusableInput(f"Cannot read the config in {folder}: {first_line(error)}") from error
    return model.requires_grad_(False)._apply(lambda weight: torch.empty(0, dtype=weight.dtype)).eval()


def _require_known_programs(folder: Path, entries: dict[str, Any], model: Any) -> None:
    inputs = {name: entry.get("metadata", {}).get("kwargs", {}) for name, entry in entries.items()}
    steps = {"encoder", "prefill", "decode"} if model.config.is_encoder_decoder else {"decode"}
    is_whole = inputs.keys() == {"model"} and inputs["model"]
    is_ours = inputs.keys() == steps and "keys" in inputs["decode"]
    passes_its_cache = inputs.keys() == {"prefill", "decode"} and "cache" in inputs["decode"]
    if not (is_whole or is_ours or (passes_its_cache and not model.config.is_encoder_decoder)):
        raise UnusableInput(
            f"{folder} has programs that `generate` cannot run by themselves: {', '.join(inputs)}. "
            "Use 'frostfold export', or frostfold.load_all."
        )


def _replace_forward(module: Any, run: Callable[[dict[str, Any], bool], Any]) -> None:
    """`run` gets the arguments that mean something to the model, by name, and whether to return a cache."""
    signature = inspect.signature(module.forward)
    named = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}

    def matters(name: str, value: Any) -> bool:
        """The model itself passes over a name that it does not know, such as a tokenizer's offsets."""
        if value is None or (name.startswith("output_") and value is False):
            return False
        return value is not named[name].default if name in named else name in TransformersKwargs.__optional_keys__

    @functools.wraps(type(module).forward)  # `generate` and pipelines read the signature
    def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(named, args, strict=False), **kwargs)
        if "past_key_values" in given:
            given["cache"] = given.pop("past_key_values")
        as_dict, use_cache = (given.pop(flag, None) is not False for flag in ("return_dict", "use_cache"))
        output = run({name: value for name, value in given.items() if matters(name, value)}, use_cache)
        return output if as_dict else output.to_tuple()

    module.forward = forward.__get__(module)


def _refuse_state_dict(*_: Any) -> NoReturn:
    raise RuntimeError("The weights of this model are in its programs. To save it, copy its folder.")
