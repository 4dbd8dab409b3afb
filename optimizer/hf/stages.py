"""Which programs a model becomes.

model     the whole of a model that does not generate
encoder   the encoder of one that does
prefill   its decoder's first step, which also returns the keys and values of the encoder's output
decode    any other step, of any number of tokens. A decoder without an encoder needs no more than this.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from frostfold.common.errors import UnusableInput
from frostfold.hf.cache import PARTS, PLAIN_LAYERS, TracedLayer, layers_in
from frostfold.hf.examples import Batch, dynamic_axes

# Unlike each other, and unlike the sizes of the example batch, so that torch takes none of them for equal.
_NEW_TOKENS, _ALL_TOKENS, _ROOM, _KEPT_LOGITS = 5, 11, 13, 3


@dataclass(frozen=True)
class Stage:
    """A module to export, with its example and the dynamic shapes of that."""

    module: Any
    inputs: dict[str, Any]
    dynamic_shapes: dict[str, Any]


@dataclass(frozen=True)
class StepNames:
    """What a model calls the inputs of its decoder."""

    ids: str
    mask: str
    positions: str

    @classmethod
    def of(cls, config: Any) -> "StepNames":
        prefix = "decoder_" if config.is_encoder_decoder else ""
        return cls(f"{prefix}input_ids", f"{prefix}attention_mask", f"{prefix}position_ids")


def stages_of(model: Any, batches: Sequence[Batch]) -> dict[str, Stage]:
    if not model.can_generate():
        return {"model": _whole(model, batches)}
    if not model.config.is_encoder_decoder:
        if others := batches[0].keys() - {"input_ids", "attention_mask", "token_type_ids"}:
            raise UnusableInput(f"A decoder that also takes {', '.join(sorted(others))} cannot be exported yet.")
        return {"decode": _step(model, batches, {})}
    encoder = model.get_encoder()
    encoded = [_encoded(encoder, batch) for batch in batches]
    return {
        "encoder": _whole(encoder, batches),
        "prefill": _step(model, encoded, encoded[0], is_first=True),
        "decode": _step(model, encoded, encoded[0]),
    }


def _encoded(encoder: Any, batch: Batch) -> Batch:
    masks = {name: tensor for name, tensor in batch.items() if name == "attention_mask"}
    return {"encoder_states": encoder(**batch)[0], **masks}


def _whole(module: Any, batches: Sequence[Batch]) -> Stage:
    flags = {"use_cache": False} if "use_cache" in inspect.signature(module.forward).parameters else {}
    sizes = {
        name: {axis: tuple(batch[name].shape[axis] for batch in batches) for axis in axes}
        for name, axes in dynamic_axes(batches).items()
    }
    return _stage(module, lambda **inputs: module(**inputs, **flags), batches[0], sizes)


def _step(model: Any, batches: Sequence[Batch], encoded: Batch, *, is_first: bool = False) -> Stage:
    names, taken = StepNames.of(model.config), inspect.signature(model.forward).parameters
    rows = len(next(iter(batches[0].values())))
    ids = torch.arange(rows * _ALL_TOKENS).view(rows, -1) % model.config.get_text_config(decoder=True).vocab_size
    if (text := batches[-1].get("input_ids")) is not None:  # without inputs, a lower precision is judged on this
        ids = text[:rows, torch.arange(_ALL_TOKENS) % text.shape[1]]
    own, cross = _caches(_forward(model, {names.ids: ids, **encoded}, None).cache)

    inputs: dict[str, Any] = {names.ids: ids[:, -_NEW_TOKENS:].clone(), names.mask: torch.ones_like(ids)}
    sizes: dict[str, Any] = {names.ids: {0: "rows", 1: "new"}, names.mask: {0: "rows", 1: "all"}}
    if names.positions in taken:
        inputs[names.positions] = torch.arange(_ALL_TOKENS)[-_NEW_TOKENS:].repeat(rows, 1)
        sizes[names.positions] = sizes[names.ids]
    if "logits_to_keep" in taken:
        inputs["logits_to_keep"], sizes["logits_to_keep"] = torch.arange(_NEW_TOKENS)[-_KEPT_LOGITS:], {0: "kept"}
    for part, stores in _stores(own).items():
        inputs[part], sizes[part] = stores, {1: "rows", 3: "room"}
    for name, tensor in encoded.items():
        lengths = tuple(batch[name].shape[1] for batch in batches)
        # A mask that is as long as the encoder's input, and not its output, must stay free of that.
        is_dynamic = len(set(lengths)) > 1 or name == "attention_mask"
        inputs[name], sizes[name] = tensor, {0: "rows", **({1: lengths} if is_dynamic else {})}
    for part in PARTS if encoded and not is_first else ():
        inputs[f"cross_{part}"] = {index: states.contiguous() for index, states in _states(cross, part).items()}
        sizes[f"cross_{part}"] = {axis * 2: size for axis, size in sizes["encoder_states"].items()}

    def step(keys: Batch, values: Batch, cross_keys: Any = None, cross_values: Any = None, **given: Tensor) -> Batch:
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        lengths = given[names.mask].shape[1], given[names.ids].shape[1]
        for index, name, place in layers_in(keys):
            cache.layers[index] = TracedLayer(keys[name][place], values[name][place], *lengths)
        if encoded:
            cache = EncoderDecoderCache(cache, _filled(model, cross_keys or {}, cross_values or {}))
        # Any input may alias the cache that is written, so no rule would touch a lookup that reads one directly.
        given |= {name: given[name].clone() for name in (names.ids, names.positions) if name in given}
        results = {"logits": _forward(model, given, cache).logits}
        for part in PARTS if is_first else ():
            states = _states(cache.cross_attention_cache, part)
            results[f"cross_{part}"] = {index: tensor.contiguous() for index, tensor in states.items()}
        return results

    return _stage(model, step, inputs, sizes)


def _forward(model: Any, given: Batch, cache: Any) -> Any:
    inputs: dict[str, Any] = dict(given)
    if "encoder_states" in inputs:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=inputs.pop("encoder_states"))
    return model(**inputs, cache=cache, use_cache=True)


def _caches(cache: Any) -> tuple[Any, Any]:
    """That of self-attention, and that of attention to the encoder, if any."""
    is_pair = isinstance(cache, EncoderDecoderCache)
    own, cross = (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache, None)
    for layer in own.layers if isinstance(own, DynamicCache) else [own]:
        if type(layer) not in PLAIN_LAYERS:
            raise UnusableInput(f"It keeps a {type(layer).__name__}, and only keys and values can be exported yet.")
    return own, cross


def _states(cache: Any, part: str) -> Batch:
    """The keys or the values, by the number of their layer. A layer that reads another's has none."""
    return {str(index): getattr(layer, part) for index, layer in enumerate(cache.layers) if layer.is_initialized}


def _stores(cache: Any) -> dict[str, Batch]:
    """A sliding layer may have dropped tokens, so what each has is repeated to fill the room."""
    runs: dict[str, list[Any]] = {}
    previous = None
    for index, layer in enumerate(cache.layers):
        kind = layer.is_initialized and (layer.keys.shape[1::2], layer.values.shape[1::2])
        if kind and kind != previous:
            run = runs[str(index)] = []
        if kind:
            run.append(layer)
        previous = kind

    def stacked(states: list[Tensor]) -> Tensor:
        return torch.stack([each[:, :, torch.arange(_ROOM) % each.shape[2]] for each in states]).contiguous()

    return {
        part: {name: stacked([getattr(layer, part) for layer in layers]) for name, layers in runs.items()}
        for part in PARTS
    }


def _filled(model: Any, keys: Batch, values: Batch) -> Any:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    for index in keys:
        layer = cache.layers[int(index)]
        layer.keys, layer.values, layer.is_initialized = keys[index], values[index], True
    return cache


def _stage(module: Any, forward: Callable[..., Any], inputs: dict[str, Any], sizes: dict[str, Any]) -> Stage:
    """`sizes` has a label for each dynamic axis of each input. Axes with equal labels are equal in every call."""

    def with_equal_sizes(**given: Any) -> Any:
        first: dict[Any, Any] = {}
        for name, labels in sizes.items():
            for tensor in tree_leaves(given[name]):
                for axis, label in labels.items():
                    torch._check(tensor.shape[axis] == first.setdefault(label, tensor.shape[axis]))
        return forward(**given)

    # A shallow copy, so that the weights keep the names that they have in a checkpoint.
    stand_in = copy.copy(module)
    stand_in.forward = with_equal_sizes
    shapes = {name: _dynamic(value, sizes[name]) for name, value in inputs.items()}
    return Stage(stand_in, dict(inputs), shapes)


def _dynamic(value: Any, axes: Sequence[int]) -> Any:
    return tree_map(lambda _: dict.fromkeys(axes, Dim.AUTO), value)
