"""Speech to text, translation and embeddings, on real inputs, beside eager transformers."""

import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import frostfold
from benchmarks.real_inputs import prose, recordings
from benchmarks.serving.folders import optimized
from frostfold.api.bench import interleave
from sample_models.hub import MINILM, pretrained

PARTS = {"whisper": "openai/whisper-tiny", "flan-t5": "google/flan-t5-small", "minilm": MINILM}
HEADER = "| Model | Work | Eager, ms | frostfold, ms | Speed-up |\n|---|---|--:|--:|--:|"
_SECONDS, _SAMPLE_RATE = 1.0, 16_000

#: What is done, and a call of the eager model and of the served one that does it.
Work = tuple[str, list[Callable[[], Any]]]


def _sentences(count: int) -> list[str]:
    found = dict.fromkeys(each for text in prose() for each in re.split(r"(?<=\.) ", text) if 30 < len(each) < 300)
    return list(found)[:: len(found) // count][:count]


def _whisper(name: str, served: Any) -> Iterator[Work]:
    extractor, longest = transformers.AutoFeatureExtractor.from_pretrained(name), max(recordings(), key=len)
    features = extractor((longest / 2**15).numpy(), sampling_rate=_SAMPLE_RATE, return_tensors="pt")
    models = pretrained("AutoModelForSpeechSeq2Seq", name), served
    calls: list[Callable[[], Any]] = [partial(model.generate, **features, language="en") for model in models]
    yield f"{len(longest) / _SAMPLE_RATE:.0f} seconds of speech", calls


def _flan_t5(name: str, served: Any) -> Iterator[Work]:
    tokenizer, eager = transformers.AutoTokenizer.from_pretrained(name), pretrained("AutoModelForSeq2SeqLM", name)
    for count in (1, 8):
        texts = [f"translate English to German: {sentence}" for sentence in _sentences(count)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        yield f"a batch of {count}", [partial(model.generate, **inputs, max_new_tokens=32) for model in (eager, served)]


def _minilm(name: str, served: Any) -> Iterator[Work]:
    from sentence_transformers import SentenceTransformer

    encoders = [SentenceTransformer(name, device="cpu") for _ in range(2)]
    encoders[1][0].model = served
    for count in (1, 128):
        calls: list[Callable[[], Any]] = [
            partial(encoder.encode, _sentences(count), batch_size=32, convert_to_tensor=True) for encoder in encoders
        ]
        yield "1 sentence" if count == 1 else f"{count} sentences, in batches of 32", calls


_WORK = {"whisper": _whisper, "flan-t5": _flan_t5, "minilm": _minilm}


def prepare(part: str, folder: Path) -> Path:
    return optimized(PARTS[part], folder)


def rows(part: str, folder: Path) -> list[str]:
    found = []
    for label, calls in _WORK[part](PARTS[part], frostfold.hf.load(prepare(part, folder))):
        torch.testing.assert_close(calls[1](), calls[0](), rtol=0, atol=1e-4)
        eager, served = map(statistics.median, interleave(calls, _SECONDS))
        found.append(f"| {Path(PARTS[part]).name} | {label} | {eager:.1f} | {served:.1f} | {eager / served:.2f} |")
    return found
