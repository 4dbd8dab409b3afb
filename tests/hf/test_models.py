"""From a transformers model's folder to `generate` and `pipeline`."""

import copy
import json
from functools import cache

import pytest
import torch
import transformers
from transformers.exporters import DynamoConfig, DynamoExporter, ExportedModel
from typer.testing import CliRunner

import frostfold
from frostfold_cli.app import app
from tests import tiny_transformers as tiny
from tests.support import assert_close

SENTENCES = ["the frost came early that year", "each fold"]
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3},
    "no cache": {"use_cache": False},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """For a builder: the eager model, its tokenizer, the loaded export, and the export's folder."""

    @cache
    def serve(build):
        folder = tmp_path_factory.mktemp(build.__name__)
        model, tokenizer = tiny.saved(build, folder / "source")
        result = CliRunner().invoke(app, ["export", str(folder / "source"), "-o", str(folder / "exported"), "--json"])
        assert result.exit_code == 0, result.output
        assert str(folder / "exported/tokenizer.json") in json.loads(result.stdout)["files"]
        frostfold.optimize(folder / "exported", folder / "optimized")
        return model, tokenizer, frostfold.hf.load(folder / "optimized"), folder / "optimized"

    return serve


def generated(model, inputs, **options):
    torch.manual_seed(0)
    return model.generate(
        **inputs, min_new_tokens=9, max_new_tokens=9, return_dict_in_generate=True, output_logits=True, **options
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("build", [tiny.decoder, tiny.translator])
def test_generate_agrees_with_eager(served, build, way):
    model, tokenizer, loaded, _ = served(build)
    for texts in (SENTENCES, ["frost"]):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        expected, actual = (generated(each, inputs, **WAYS[way]) for each in (model, loaded))
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
        assert torch.equal(actual.sequences, expected.sequences)


def test_a_step_writes_into_the_cache_and_a_copy_of_it_goes_its_own_way(served):
    model, _, loaded, _ = served(tiny.decoder)
    ids = torch.arange(3, 11)[None]
    cache = loaded(ids[:, :5]).cache
    address, branch = cache.layers[0].keys.data_ptr(), copy.deepcopy(cache)
    loaded(ids[:, 5:6], cache=cache)
    loaded(ids[:, :2], cache=branch)
    assert_close(loaded(ids[:, 6:], cache=cache).logits, model(ids).logits[:, 6:].detach())
    assert (cache.layers[0].keys.data_ptr(), cache.get_seq_length()) == (address, 8)


def test_a_cache_is_cropped_in_place_grows_and_passes_to_and_from_eager(served):
    model, _, loaded, _ = served(tiny.decoder)
    ids = torch.arange(300)[None] % 17 + 3
    expected, cache = model(ids).logits.detach(), transformers.DynamicCache()
    with torch.no_grad():
        model(ids[:, :4], cache=cache)
    loaded(ids[:, 4:9], cache=cache)
    address = cache.layers[0].keys.data_ptr()
    cache.crop(-2)
    assert_close(loaded(ids[:, 7:8], cache=cache).logits, expected[:, 7:8])
    assert cache.layers[0].keys.data_ptr() == address
    assert_close(loaded(ids[:, 8:299], cache=cache).logits, expected[:, 8:299])
    assert_close(model(ids[:, 299:], cache=cache).logits.detach(), expected[:, 299:])
    with pytest.raises(frostfold.InputRejected, match=r"must have the shape \[1, 301\]"):
        loaded(ids[:, :1], attention_mask=torch.ones(1, 1), cache=cache)


def test_recorded_calls_serve_as_inputs(served, tmp_path):
    _, tokenizer, loaded, folder = served(tiny.decoder)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    with frostfold.hf.recording(loaded, tmp_path):
        expected = generated(loaded, inputs).logits
    generated(loaded, inputs)
    files = sorted((tmp_path / "decode").iterdir())
    assert_close(loaded.exported_programs["decode"](**torch.load(files[-1]))["logits"][:, -1], expected[-1])
    assert len(files) == len(expected)
    assert frostfold.verify(folder.with_name("exported"), folder, inputs=tmp_path).passed


def test_streaming_and_the_text_generation_pipeline(served):
    model, tokenizer, loaded, folder = served(tiny.decoder)
    options = {"max_new_tokens": 5, "do_sample": False, "return_full_text": False}
    expected = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)("the frost", **options)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    write = transformers.pipeline("text-generation", model=loaded, tokenizer=str(folder))
    assert write("the frost", streamer=streamer, **options) == expected
    assert "".join(streamer).split() == expected[0]["generated_text"].split() != []


def test_an_encoder_stands_in_for_its_model(served):
    model, tokenizer, loaded, folder = served(tiny.tagger)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt", return_offsets_mapping=True)
    expected, actual = model(**inputs), loaded(**inputs)
    assert (type(actual), loaded.device, loaded.dtype) == (type(expected), model.device, model.dtype)
    assert_close(actual.logits, expected.logits.detach())
    assert_close(loaded(inputs.input_ids, return_dict=False)[0], model(inputs.input_ids).logits.detach())
    tags = (transformers.pipeline("ner", model=each, tokenizer=tokenizer)(SENTENCES[0]) for each in (model, loaded))
    assert len({tuple(tag["entity"] for tag in each) for each in tags}) == 1
    assert_close(ExportedModel.from_pretrained(folder, trust_remote_code=True)(**inputs).logits, actual.logits)


def test_what_the_export_cannot_do_is_refused(served):
    model, tokenizer, loaded, _ = served(tiny.decoder)
    padded = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    ids = padded.input_ids
    for inputs, message in (
        ({"input_ids": ids, "labels": ids}, "without labels"),
        ({"input_ids": ids, "output_hidden_states": True}, "without output_hidden_states"),
        ({"input_ids": ids, "cache": transformers.StaticCache(model.config, 16)}, "takes a DynamicCache"),
        (padded, "pass position_ids"),
    ):
        with pytest.raises(frostfold.InputRejected, match=message):
            loaded(**inputs)
    for misuse in (loaded.half, loaded.state_dict):
        with pytest.raises(RuntimeError):
            misuse()
    assert loaded.dtype == torch.float32


def test_a_task_chooses_the_head(tmp_path):
    model, tokenizer = tiny.saved(tiny.tagger, tmp_path / "source")
    with pytest.raises(frostfold.UnusableInput, match="no bert model for image-classification"):
        frostfold.hf.export(tmp_path / "source", tmp_path / "out", task="image-classification")
    frostfold.hf.export(tmp_path / "source", tmp_path / "out", task="feature-extraction")
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    actual = frostfold.hf.load(tmp_path / "out", engine="torch")(**inputs).last_hidden_state
    assert_close(actual, model.bert(**inputs).last_hidden_state.detach())


def test_the_folder_of_transformers_own_exporter_passes_its_cache_along(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.TEXT, **tiny.SIZES)).eval()
    ids, positions = torch.randint(3, 20, (2, 6)), torch.arange(6).repeat(2, 1)
    mask = torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]])
    example = {"input_ids": ids[:, :4].clone(), "attention_mask": mask[:, :4].clone()}
    DynamoExporter().export_for_generation(model, example, DynamoConfig(dynamic=True)).save_pretrained(tmp_path / "a")
    frostfold.optimize(tmp_path / "a", tmp_path / "b")
    programs, cache = frostfold.load_all(tmp_path / "b"), transformers.DynamicCache(config=model.config)
    for name, start, end in (("prefill", 0, 5), ("decode", 5, 6)):
        step = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
        output = programs[name](**step, attention_mask=mask[:, :end], cache=cache)
        cache = output.cache
    assert (type(cache), cache.get_seq_length()) == (transformers.DynamicCache, 6)
    assert_close(output.logits, model(ids, attention_mask=mask).logits[:, 5:].detach())
    loaded = frostfold.hf.load(tmp_path / "b", engine="torch")
    for inputs in ({"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1, :3]}):
        expected, actual = (generated(each, inputs) for each in (model, loaded))
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
