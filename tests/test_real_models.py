"""Whole models. Those marked `hub` are downloaded from huggingface.co: `make test-hub`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import frostfold
from sample_models import build
from tests.support import assert_close

hub = pytest.mark.hub


@pytest.mark.parametrize(
    ("name", "batch"),
    [("demo", 5), pytest.param("minilm-dynamic", 3, marks=hub), pytest.param("resnet-50", 1, marks=hub)],
)
def test_both_targets_match_eager_on_new_inputs(tmp_path, name, batch):
    sample = build(name)
    torch.export.save(sample.export(), tmp_path / "model.pt2")
    inputs = {key: value[:1].repeat_interleave(batch, 0).roll(1, -1) for key, value in sample.inputs.items()}
    with torch.no_grad():
        expected = sample.module(**inputs)
    for target in ("portable", "cpu"):
        report = frostfold.optimize(tmp_path / "model.pt2", tmp_path / "out.pt2", target=target).report
        assert (report.verification.passed, report.warnings) == (True, [])
        assert report.after.ops_by_kind.keys().isdisjoint({"batch_norm", "dropout"})
        for module in (torch.export.load(tmp_path / "out.pt2").module(), frostfold.load(tmp_path / "out.pt2")):
            actual = module(**inputs)
            assert type(actual) is type(expected)
            for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                assert_close(one, other)


def test_the_result_can_be_decomposed_and_traced_again():
    sample = build("demo")
    program = frostfold.optimize(sample.export()).program
    for module in (
        program.run_decompositions().module(),
        torch.compile(program.module(), backend="aot_eager", fullgraph=True),
    ):
        assert_close(module(**sample.inputs), sample.module(**sample.inputs).detach())


@hub
def test_an_encoder_and_decoder_go_from_their_name_to_generate(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    frostfold.hf.export("google/flan-t5-small", tmp_path / "exported")
    frostfold.optimize(tmp_path / "exported", tmp_path / "fast", weights="external")
    texts = ["translate English to German: The hills are white.", "What is the capital of France?"]
    inputs = AutoTokenizer.from_pretrained(tmp_path / "fast")(texts, padding=True, return_tensors="pt")
    models = frostfold.hf.load(tmp_path / "fast"), AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    assert torch.equal(*(model.generate(**inputs, num_beams=3, max_new_tokens=20) for model in models))


@hub
def test_an_image_classifier_goes_from_its_name_to_a_pipeline(tmp_path):
    from PIL import Image
    from transformers import pipeline

    frostfold.hf.export("microsoft/resnet-50", tmp_path)
    picture = Image.radial_gradient("L").convert("RGB")
    actual = pipeline("image-classification", model=frostfold.hf.load(tmp_path), image_processor=str(tmp_path))(picture)
    expected = pipeline("image-classification", model="microsoft/resnet-50")(picture)
    assert actual == [guess | {"score": pytest.approx(guess["score"], abs=1e-4)} for guess in expected]
