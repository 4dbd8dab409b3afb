"""Calls a folder's programs with the arguments that the model's own `forward` takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from frostfold.common.errors import InputRejected
from frostfold.hf.cache import PARTS, Keeper
from frostfold.hf.stages import StepNames

#: What a model takes for an input that is left out.
_DEFAULTS = {"attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Component:
    """A loaded program, and what transformers' exporter recorded about its example."""

    module: nn.Module
    metadata: Mapping[str, Any]

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.metadata["kwargs"]  # type: ignore[no-any-return]

    def __call__(self, given: dict[str, Any]) -> Any:
        inputs = {**self.metadata.get("in_constants", {}), **given}
        if unknown := [name for name in inputs if name not in self.inputs]:
            raise InputRejected(f"The model was exported without {', '.join(unknown)}.")
        for name, described in self.inputs.items():
            value = inputs[name] = inputs[name] if name in inputs else self._default(name, given)
            # Processors and pipelines differ on the type of a mask.
            if name in _DEFAULTS and value.dtype != _dtype(described):
                inputs[name] = value.to(_dtype(described))
        return self.module(**inputs)

    def _default(self, name: str, given: dict[str, Any]) -> Tensor:
        """As large as a given input, along those of its axes that were as large in the example."""
        for other, value in given.items() if name in _DEFAULTS else ():
            sizes = iter(zip(self.inputs[other].get("shape", ()), getattr(value, "shape", ()), strict=False))
            shape = [next((now for then, now in sizes if then == size), -1) for size in self.inputs[name]["shape"]]
            if -1 not in shape:
                return torch.full(shape, _DEFAULTS[name], dtype=_dtype(self.inputs[name]))
        raise InputRejected(f"The model was exported with {name}, and needs it.")


def _dtype(described: Mapping[str, Any]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, described["dtype"])
    return dtype


class Decoder:
    """One step of generation. It writes the step's keys and values into the cache that it is given."""

    def __init__(self, components: Mapping[str, Component], config: Any) -> None:
        self._components, self._config, self._names = components, config, StepNames.of(config)
        self._inputs = components["decode"].inputs

    @cached_property
    def _keeper(self) -> Keeper:
        shapes = {part: {name: each["shape"] for name, each in self._leaves(part).items()} for part in PARTS}
        return Keeper(shapes, _dtype(next(iter(self._leaves("keys").values()))))

    def __call__(self, given: dict[str, Any], use_cache: bool) -> Any:
        if self._names.ids not in given:
            raise InputRejected(f"The model was exported with {self._names.ids}, and needs it.")
        cache = given.pop("cache", None)
        if cache is None:
            cache = self._new_cache()
        if isinstance(cache, EncoderDecoderCache) != self._config.is_encoder_decoder:
            raise InputRejected(f"The model was exported for a {type(self._new_cache()).__name__}.")
        returned = cache if use_cache else None
        if not self._config.is_encoder_decoder:
            return CausalLMOutputWithPast(logits=self._step("decode", given, cache)["logits"], cache=returned)
        states = self._encoded(given)
        given.setdefault("attention_mask", torch.ones(states.shape[:2], dtype=torch.long))
        if "attention_mask" not in self._inputs:
            del given["attention_mask"]
        logits = self._attend(given | {"encoder_states": states}, cache)
        return Seq2SeqLMOutput(logits=logits, cache=returned, encoder_last_hidden_state=states)

    def _new_cache(self) -> Any:
        own, cross = (DynamicCache(config=self._config.get_text_config(decoder=True)) for _ in range(2))
        return EncoderDecoderCache(own, cross) if self._config.is_encoder_decoder else own

    def _encoded(self, given: dict[str, Any]) -> Tensor:
        """Takes the encoder's inputs out of `given`, except its mask, which the decoder reads too."""
        encoder = self._components["encoder"]
        inputs = {name: given[name] for name in encoder.inputs if name in given}
        for name in inputs.keys() - self._inputs.keys():
            del given[name]
        states: Tensor = (given.pop("encoder_outputs") if "encoder_outputs" in given else encoder(inputs))[0]
        return states

    def _attend(self, given: dict[str, Any], cache: Any) -> Tensor:
        """The first step computes the keys and values of the encoder's output, and the others read them."""
        layers = {index: cache.cross_attention_cache.layers[int(index)] for index in self._leaves("cross_keys")}
        if cache.cross_attention_cache.get_seq_length():
            given["cross_keys"] = {index: layer.keys for index, layer in layers.items()}
            given["cross_values"] = {index: layer.values for index, layer in layers.items()}
            results = self._step("decode", given, cache.self_attention_cache)
        else:
            results = self._step("prefill", given, cache.self_attention_cache)
            for index, layer in layers.items():
                layer.update(results["cross_keys"][index], results["cross_values"][index])
                cache.is_updated[int(index)] = True
        logits: Tensor = results["logits"]
        return logits

    def _step(self, program: str, given: dict[str, Any], cache: Any) -> Any:
        rows, count = given[self._names.ids].shape
        stores = self._keeper.with_room(cache, rows, count)
        self._complete(given, rows, stores.length, count)
        results = self._components[program](given | stores.parts)
        stores.length += count
        return results

    def _complete(self, given: dict[str, Any], rows: int, past: int, count: int) -> None:
        names = self._names
        mask = given[names.mask].long() if names.mask in given else torch.ones(rows, past + count, dtype=torch.long)
        if mask.shape != (rows, past + count):  # the program takes the length of the cache from it
            raise InputRejected(f"{names.mask} must have the shape {[rows, past + count]}, not {list(mask.shape)}.")
        given[names.mask] = mask
        if names.positions in self._inputs and names.positions not in given:
            # Some models count padding as positions and others do not, and a program cannot tell which this one is.
            if (mask[:, 1:] > mask[:, :-1]).any():
                raise InputRejected(f"With padding on the left, pass {names.positions}, as generate does.")
            given[names.positions] = torch.arange(past, past + count)
        if names.positions in given and given[names.positions].shape != (rows, count):
            given[names.positions] = given[names.positions].expand(rows, count)
        if "logits_to_keep" in self._inputs and isinstance(kept := given.get("logits_to_keep", 0), int):
            given["logits_to_keep"] = torch.arange(*slice(-kept, None).indices(count))

    def _leaves(self, name: str) -> Mapping[str, Any]:
        return self._inputs[name]["leaves"]  # type: ignore[no-any-return]


class CopyingDecoder(Decoder):
    """For the programs of transformers' own `export_for_generation`, which take a whole cache and return a new one."""

    def _step(self, program: str, given: dict[str, Any], cache: Any) -> Any:
        (rows, count), past, kept = given[self._names.ids].shape, cache.get_seq_length(), given.pop("logits_to_keep", 0)
        self._complete(given, rows, past, count)
        if self._names.mask not in self._inputs and given[self._names.mask].all():
            del given[self._names.mask]
        output = self._components["decode" if past else "prefill"](given | {"cache": cache})
        cache.layers = output.cache.layers
        return {"logits": output.logits[:, slice(-kept, None) if isinstance(kept, int) else kept]}
