"""Real text, photographs and speech for the sample models, in two sets that share no passage, picture or recording."""

import importlib.util
import os
import re
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from sample_models.hub import MINILM

Inputs = dict[str, Tensor]

_TOKENIZERS = {
    "minilm": MINILM,
    "bert-base": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "t5-encoder": "google-t5/t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
_PHOTOGRAPHS = (
    "astronaut.png chelsea.png camera.png coffee.png rocket.jpg motorcycle_left.png grass.png brick.png coins.png "
    "clock_motion.png ihc.png gravel.png"
).split()
_IMAGENET_MEAN, _IMAGENET_DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_SPEECH = Path(os.environ.get("SPEECH", "/usr/share/pocketsphinx/test/data"))
_COUNT = 16


def real_inputs(model: str, example: Inputs) -> tuple[list[Inputs], list[Inputs]]:
    """Inputs to optimize with, and others to measure the error on."""
    name, like = next(iter(example.items()))
    if name == "input_ids":
        sources = _passages(_TOKENIZERS[model], like.shape[1])
    else:
        sources = _photographs(like.shape[-1]) if name == "pixel_values" else _pieces_of_speech(like.shape[1])

    def inputs(chosen: list[list[Tensor]]) -> list[Inputs]:
        values = [value for source in chosen for value in source]
        return [
            example | {name: value[None].contiguous()} for value in values[:: max(len(values) // _COUNT, 1)][:_COUNT]
        ]

    return inputs(sources[::2]), inputs(sources[1::2])


def prose() -> list[str]:
    """That of each topic of Python's language reference."""
    texts = (
        " ".join(" ".join(part.split()) for part in topic.split("\n\n") if re.match(r"[A-Z][^*=]{120}", part))
        for topic in topics.values()
    )
    return list({text[:80]: text for text in texts}.values())


def _passages(tokenizer_name: str, length: int) -> list[list[Tensor]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    encoded = (tokenizer(text, truncation=True, max_length=length)["input_ids"] for text in prose())
    return [[torch.tensor(ids)] for ids in encoded if len(ids) == length]


def _photographs(size: int) -> list[list[Tensor]]:
    """Three crops of each."""
    from PIL import Image

    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise SystemExit("The photographs come with scikit-image.")
    sources = []
    for name in _PHOTOGRAPHS:
        image = Image.open(Path(package.origin).with_name("data") / name).convert("RGB")
        (width, height), side = image.size, min(image.size)
        part = side * 3 // 4
        boxes = [
            ((width - side) // 2, 0, (width + side) // 2, side),
            (0, 0, part, part),
            (width - part, height - part, width, height),
        ]
        crops = (torch.tensor(np.array(image.crop(box).resize((size, size)))) / 255 for box in boxes)
        sources.append([((crop - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).permute(2, 0, 1) for crop in crops])
    return sources


def recordings() -> list[Tensor]:
    """16-bit samples at 16 kHz, as floats."""
    found = []
    for path in sorted(_SPEECH.glob("*/*.wav")):
        with wave.open(str(path)) as file:
            found.append(torch.tensor(np.frombuffer(file.readframes(file.getnframes()), np.int16)).float())
    if not found:
        raise SystemExit(f"There is no speech in {_SPEECH}. Install Debian's pocketsphinx-testdata, or set SPEECH.")
    return found


def _pieces_of_speech(length: int) -> list[list[Tensor]]:
    """Normalized as wav2vec 2.0 expects."""
    return [
        [(piece - piece.mean()) / piece.std() for piece in samples.split(length) if len(piece) == length]
        for samples in recordings()
    ]
