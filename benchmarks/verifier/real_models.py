"""Pretrained models: some to put faults in, and those whose rounding is large."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import sample_models
from benchmarks.real_inputs import real_inputs
from benchmarks.verifier.subjects import Subject

_SAMPLE_RATE = 16000
_CALLS = 4


def _sample(name: str) -> Subject:
    sample = sample_models.build(name)
    return Subject(sample.module, tuple(sample.inputs.values()), has_mask="attention_mask" in sample.inputs)


def _resnet() -> Subject:
    """On a small image, since each fault is also run in float64."""
    return Subject(_sample("resnet-50").module, (torch.randn(1, 3, 96, 96),))


def _speech() -> list[Tensor]:
    """Seconds of recorded speech."""
    calls, _ = real_inputs("wav2vec2", {"input_values": torch.empty(1, _SAMPLE_RATE)})
    return [call["input_values"] for call in calls]


def _wav2vec2() -> Subject:
    subject = _sample("wav2vec2")
    return Subject(subject.module, subject.example, inputs=_speech()[:_CALLS])


def _whisper_encoder() -> Subject:
    import transformers

    extract = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    clips = (torch.cat(_speech(), dim=1)[0] * 0.05).chunk(_CALLS)
    inputs = [extract(clip.numpy(), sampling_rate=_SAMPLE_RATE, return_tensors="pt").input_features for clip in clips]
    subject = _sample("whisper-encoder")
    return Subject(subject.module, subject.example, inputs=inputs)


def _dynamic_int8_minilm() -> Subject:
    """With attention written out, whose rewrite changes the rounding in front of each quantization."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_  # type: ignore[import-untyped]

    subject = _sample("minilm")
    subject.module.set_attn_implementation("eager")  # type: ignore[operator]
    quantize_(subject.module, Int8DynamicActivationInt8WeightConfig())
    return subject


ORDINARY: dict[str, Callable[[], Subject]] = {
    "minilm": partial(_sample, "minilm"),
    "distilgpt2": partial(_sample, "distilgpt2"),
    "resnet-50": _resnet,
}

#: Each with the dtype to convert it to, if any.
TOUCHY: dict[str, tuple[Callable[[], Subject], torch.dtype | None]] = {
    "whisper-tiny's encoder on speech": (_whisper_encoder, None),
    "wav2vec2 on speech": (_wav2vec2, None),
    "SmolLM2 in bf16": (partial(_sample, "smollm2"), torch.bfloat16),
    "MiniLM in torchao's dynamic int8": (_dynamic_int8_minilm, None),
}
