"""Batches to export a model on and to check it with, made by the model's own tokenizer or processor."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import FeatureExtractionMixin, ImageProcessingMixin, PreTrainedTokenizerBase

from frostfold.common.errors import UnusableInput

Batch = dict[str, Tensor]
_SENTENCE = "The frost came early that year, and by morning each fold in the hills was white, and so were the sheep."


@dataclass(frozen=True)
class _Sizes:
    rows: int
    tokens: int
    picture: tuple[int, int]
    seconds: float


# The first is exported. An axis is dynamic if it differs between them. Torch takes a size of one for fixed.
_BATCHES = (_Sizes(2, 7, (96, 128), 0.5), _Sizes(1, 4, (160, 100), 1.1), _Sizes(3, 12, (64, 64), 0.3))


def example_batches(model: Any, processor: Any) -> list[Batch]:
    reader = model.get_encoder() if model.can_generate() and model.config.is_encoder_decoder else model
    taken = inspect.signature(reader.forward).parameters
    parts = [processor, *vars(processor).values()]
    makers = [
        (make, part)
        for kind, names, make in _MODALITIES
        for part in parts
        if isinstance(part, kind) and any(name in taken for name in names)
    ]
    batches = []
    for sizes in _BATCHES:
        made = {name: value for make, part in makers for name, value in make(part, sizes).items() if name in taken}
        if reader.main_input_name not in made:
            raise UnusableInput(f"Its {type(processor).__name__} makes no '{reader.main_input_name}' for the model.")
        batches.append({reader.main_input_name: made[reader.main_input_name], **made})
    return batches


def dynamic_axes(batches: Sequence[Batch]) -> dict[str, list[int]]:
    return {
        name: [axis for axis in range(tensor.dim()) if len({batch[name].shape[axis] for batch in batches}) > 1]
        for name, tensor in batches[0].items()
    }


def _text(tokenizer: Any, sizes: _Sizes) -> Any:
    """Cut to one length, since a tokenizer may have nothing to pad with."""
    sentences = [" ".join(_SENTENCE.split()[row:]) for row in range(sizes.rows)]
    made = tokenizer(sentences, truncation=True, max_length=sizes.tokens, return_tensors="pt")
    made["attention_mask"] = torch.ones_like(made["input_ids"])
    made["attention_mask"][1:, -2:] = 0
    return made


def _pictures(processor: Any, sizes: _Sizes) -> Any:
    noise = np.random.default_rng(0).integers(0, 256, (sizes.rows, *sizes.picture, 3), dtype=np.uint8)
    return processor(list(noise), return_tensors="pt")


def _sounds(extractor: Any, sizes: _Sizes) -> Any:
    rate = extractor.sampling_rate
    noise = np.random.default_rng(0).normal(0, 0.1, (sizes.rows, int(rate * sizes.seconds))).astype(np.float32)
    return extractor(list(noise), sampling_rate=rate, return_attention_mask=True, return_tensors="pt")


_MODALITIES = (
    (PreTrainedTokenizerBase, ("input_ids",), _text),
    (ImageProcessingMixin, ("pixel_values",), _pictures),
    (FeatureExtractionMixin, ("input_features", "input_values"), _sounds),
)
