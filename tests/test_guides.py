"""The README, the tutorial and the guides, word for word. Offline, a tiny model lies where a hub name points."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import frostfold
from tests import pages
from tests import tiny_transformers as tiny
from tests.support import assert_close

hub = pytest.mark.hub


def encoder():
    tagger, tokenizer = tiny.tagger()
    return transformers.BertModel(tagger.config), tokenizer


def chat_model():
    model, tokenizer = tiny.decoder()
    model.generation_config.min_new_tokens = 8
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"
    return model, tokenizer


def image_classifier():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=4)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    return transformers.ResNetForImageClassification(config), processor


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("classifier", None)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=hub)])
def provide(request):
    """Transformers looks for a folder of a model's name before it asks the hub."""

    def provide(name, build):
        if request.param == "stand-in":
            tiny.saved(build, name)
        return name

    return provide


def test_the_readme(provide):
    name = provide("dslim/bert-base-NER", tiny.tagger)
    model = pages.follow("README.md")["model"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)("the frost came to London", return_tensors="pt")
    expected = transformers.AutoModelForTokenClassification.from_pretrained(name)(**inputs)
    assert_close(model(**inputs).logits, expected.logits.detach())


@pytest.fixture
def second_is_faster(monkeypatch):
    """In the place of timing, on which no test may depend."""
    monkeypatch.setattr("frostfold.api.bench.race", lambda *_: ([[2.0], [1.0]], False))


def test_the_tutorial(capsys, second_is_faster):
    pages.follow("docs/tutorial.md")
    assert "must be 64" in capsys.readouterr().out
    assert frostfold.check("fast.pt2", forbid=["batch_norm", "dropout"]).passed


def test_the_ci_job(second_is_faster):
    pages.save_files("docs/tutorial.md")
    pages.follow("docs/guides/ci.md")
    assert "Verified" in Path("report.md").read_text(encoding="utf-8")


def test_the_embedding_service(provide):
    provide("sentence-transformers/all-MiniLM-L6-v2", encoder)
    embed = pages.follow("docs/guides/embeddings.md")["embed"]
    assert_close(embed(["the frost came early that year", "each fold"])[1], embed(["each fold"])[0], 1e-3)


def test_the_chat_model(provide, capsys):
    provide("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model)
    defined = pages.follow("docs/guides/chat.md")
    messages, config = defined["messages"], defined["model"].config
    stored = {(weight.dtype, *weight.shape) for weight in load_file("smollm-fast/weights.safetensors").values()}
    assert (torch.float32, config.vocab_size, config.hidden_size) not in stored
    assert capsys.readouterr().out.split() == f"{messages[1]['content']} {messages[3]['content']}".split()


def test_the_vision_model(provide):
    name = provide("microsoft/resnet-50", image_classifier)
    Path("photos").mkdir()
    for number in range(8):
        colours = torch.randint(256, (6, 8, 3), dtype=torch.uint8).numpy()
        Image.fromarray(colours).resize((320, 240)).save(f"photos/{number}.jpg")
    defined = pages.follow("docs/guides/vision.md")
    original = transformers.AutoModelForImageClassification.from_pretrained(name)
    actual, expected = (model(**defined["batch"]).logits for model in (defined["model"], original))
    assert len(defined["guesses"]) == 3
    assert (actual - expected).norm() <= 0.05 * expected.norm()
