"""Tiny seeded models of many kinds, through `export`, `optimize` and `hf.load`."""

import numpy as np
import pytest
import torch

import frostfold
from tests import tiny_transformers as tiny
from tests.support import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]


def served(build, folder):
    model, processor = tiny.saved(build, folder / "source")
    frostfold.hf.export(folder / "source", folder / "exported")
    frostfold.optimize(folder / "exported", folder / "optimized")
    return model.requires_grad_(False), processor, frostfold.hf.load(folder / "optimized")


def assert_generate_alike(model, loaded, inputs):
    options = {"min_new_tokens": 9, "max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = (each.generate(**inputs, **options) for each in (model, loaded))
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert torch.equal(actual.sequences, expected.sequences)


@pytest.mark.parametrize("build", [tiny.bloom, tiny.gemma, tiny.experts, tiny.deepseek, tiny.bart])
def test_text_is_generated_as_in_eager(build, tmp_path):
    model, tokenizer, loaded = served(build, tmp_path)
    for texts in (["the frost came early that year", "each fold"], ["frost"]):
        assert_generate_alike(model, loaded, tokenizer(texts, padding=True, return_tensors="pt"))


def test_speech_is_written_down_as_in_eager(tmp_path):
    model, processor, loaded = served(tiny.whisper, tmp_path)
    sounds = list(np.random.default_rng(1).normal(0, 0.1, (3, 9000)))
    assert_generate_alike(model, loaded, processor(sounds, sampling_rate=16_000, return_tensors="pt"))


@pytest.mark.parametrize("build", [tiny.resnet, tiny.detr, tiny.swin])
def test_pictures_get_the_answers_of_eager(build, tmp_path):
    model, processor, loaded = served(build, tmp_path)
    pictures = [np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8) for size in ((50, 70), (90, 60))]
    for batch in (pictures, pictures[:1]):
        inputs = processor(batch, return_tensors="pt")
        expected, actual = model(**inputs), loaded(**inputs)
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name])
