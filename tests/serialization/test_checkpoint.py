"""`checkpoint=` takes weights as people save them, and names anything else."""

import argparse
import json
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import frostfold
from frostfold.serialization.state_dicts import read_state_dict
from tests.files.tampering import edit
from tests.support import (
    Model,
    assert_behaves_like,
    batch_norm,
    export,
    randn,
    save,
)


def language_model():
    words, head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
    head.weight = words.weight

    def body(m, ids):
        return m.head(m.norm(m.mix(m.words(ids) + torch.arange(4, device=ids.device))))

    return Model(body, words=words, mix=nn.Linear(4, 4), norm=batch_norm(dims=1), head=head)


def saved_once(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if name != "head.weight"}


IDS = torch.arange(5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_sharded_bf16_checkpoint_with_tied_weights(tmp_path, device, prefix):
    with torch.device(device):
        source = save(tmp_path, language_model(), IDS.to(device))
    new = language_model().bfloat16().float()
    weights = {prefix + name: t.bfloat16() if t.is_floating_point() else t for name, t in saved_once(new).items()}
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in weights.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    frostfold.optimize(source, tmp_path / "out.pt2", checkpoint=tmp_path)
    assert_behaves_like(new, torch.export.load(tmp_path / "out.pt2").module(), [(IDS,)])


def test_the_program_may_be_the_wrapped_side(tmp_path):
    new = language_model()
    save_file(saved_once(new), tmp_path / "new.safetensors")
    program = export(Model(lambda m, ids: m.model(ids), model=language_model()), IDS)
    assert_behaves_like(new, frostfold.optimize(program, checkpoint=tmp_path).program.module(), [(IDS,)])


def test_meta_weights_need_a_checkpoint():
    with torch.device("meta"):
        program = export(language_model(), IDS.to("meta"))
    with pytest.raises(frostfold.UnusableInput, match="--checkpoint"):
        frostfold.optimize(program)


def test_every_fault_of_a_checkpoint_is_listed_at_once(tmp_path):
    weights = saved_once(language_model())
    del weights["mix.bias"]
    weights |= {
        "extra": randn(1),
        "mix.weight": randn(4, 5),
        "norm.bias": randn(4).double() / 3,
        "head.weight": randn(9, 4),
    }
    save_file(weights, tmp_path / "new.safetensors")
    with pytest.raises(frostfold.UnusableInput) as raised:
        frostfold.optimize(export(language_model(), IDS), checkpoint=tmp_path / "new.safetensors")
    for fault in (
        "unknown: extra",
        "misshapen: mix.weight",
        "convert: norm.bias",
        "tied but different",
        "missing: mix.bias.",
    ):
        assert fault in str(raised.value)


class HyperParameters(dict):
    """Like Lightning's own: a class that torch's weights_only loader does not admit."""


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def saved(content, path, **options):
    torch.save(content, path, **options)
    return path


def as_bin_folder(weights, folder):
    torch.save(argparse.Namespace(seed=1), folder / "training_args.bin")
    torch.save({"state": {}}, folder / "optimizer.pt")
    return saved(weights, folder / "pytorch_model.bin").parent


def as_bin_shards(weights, folder):
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({name: tensor for name, tensor in weights.items() if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def as_lightning(weights, folder):
    content = {
        "epoch": 3,
        "state_dict": {f"model.{name}": tensor for name, tensor in weights.items()},
        "optimizer_states": [{"state": {0: {"exp_avg": randn(2)}}}],
        "callbacks": {"best_model_score": torch.tensor(0.5)},
        "hyper_parameters": HyperParameters(args=argparse.Namespace(rate=0.1), hook=Touches(folder / "marker")),
    }
    return saved(content, folder / "epoch=3.ckpt")


def as_zipped_again(weights, folder):
    edit(path := saved(weights, folder / "weights.pt"), "", bytes, zipfile.ZIP_DEFLATED)
    return path


WAYS_TO_SAVE = {
    "in memory": lambda weights, folder: weights,
    "with extra state": lambda weights, folder: weights | {"mix._extra_state": {"note": "text"}},
    "torch.save": lambda weights, folder: saved(weights, folder / "weights.pth"),
    "before torch 1.6": lambda weights, folder: saved(weights, folder / "old", _use_new_zipfile_serialization=False),
    "training loop": lambda weights, folder: saved({"step": 9, "model": weights, "optimizer": {}}, folder / "last.pt"),
    "bin folder": as_bin_folder,
    "bin shards": as_bin_shards,
    "lightning": as_lightning,
    "zipped again": as_zipped_again,
}


@pytest.fixture(scope="module")
def program():
    return export(language_model(), IDS)


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_each_way_to_save_weights(tmp_path, program, way):
    new = language_model()
    checkpoint = WAYS_TO_SAVE[way](new.state_dict(), tmp_path)
    frostfold.optimize(program, tmp_path / "out.pt2", checkpoint=checkpoint, verify=False)
    assert_behaves_like(new, frostfold.load(tmp_path / "out.pt2"), [(IDS,)])
    assert not (tmp_path / "marker").exists()


def test_a_torch_save_file_is_mapped(tmp_path):
    path = saved({"w": torch.zeros(4)}, tmp_path / "weights.pt")
    weights = read_state_dict(path)
    with path.open("r+b") as file:
        file.write(b"\xff" * path.stat().st_size)
    assert weights["w"].isnan().all()


def written(content, path):
    path.write_bytes(content)
    return path


def as_peft_folder(folder):
    """The base model's weights beside it must not pass for the tuned ones."""
    save_file(saved_once(language_model()), folder / "model.safetensors")
    save_file({"base_model.model.mix.lora_A.weight": randn(2, 4)}, folder / "adapter_model.safetensors")
    return folder


def as_index_of_a_missing_shard(folder):
    return written(b'{"weight_map": {"w": "gone.bin"}}', folder / "pytorch_model.bin.index.json")


def as_cut_short(folder):
    return written(saved({"w": randn(99)}, folder / "whole.pt").read_bytes()[:600], folder / "part.pt")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (as_peft_folder, "PEFT adapter"),
        (lambda folder: {"mix.lora_A.weight": randn(2, 4)}, "LoRA adapter"),
        (
            lambda folder: written(b"version https://git-lfs.github.com/", folder / "model.safetensors").parent,
            "lfs pull",
        ),
        (lambda folder: saved(nn.Linear(4, 4), folder / "model.pt"), "whole module"),
        (
            lambda folder: saved({"epoch": 1, "model": nn.Linear(4, 4)}, folder / "best.pt"),
            "whole module under 'model'",
        ),
        (lambda folder: nn.Linear(4, 4), "whole module"),
        (lambda folder: saved(nn.Linear(4, 4), folder / "old.pt", _use_new_zipfile_serialization=False), "could run"),
        (lambda folder: save(folder, nn.Linear(4, 4), randn(4)), "is an exported program"),
        (lambda folder: written(b"\x08\x09\x12\x07pytorch", folder / "model.onnx"), "ONNX"),
        (lambda folder: written(b"GGUF\x03\0\0\0", folder / "model.gguf"), "GGUF"),
        (lambda folder: written(b"<!DOCTYPE html>", folder / "model.bin"), "web page"),
        (lambda folder: written(b'{"hidden_size": 4}', folder / "config.json"), "no index"),
        (lambda folder: saved([randn(4)], folder / "list.pt"), "is a list"),
        (lambda folder: {"model": {"w": randn(1)}, "ema": {"w": randn(1)}}, "several state dicts"),
        (
            lambda folder: {"mix.bias": [0.0] * 4, "norm.bias": torch.empty(4, device="meta")},
            "data: mix.bias, norm.bias",
        ),
        (as_index_of_a_missing_shard, "gone.bin: No such file"),
        (as_cut_short, "cut short"),
        (lambda folder: folder, "holds no .safetensors"),
        (lambda folder: folder / "absent.pt", "No such file"),
    ],
)
def test_anything_else_is_named(tmp_path, program, make, cause):
    with pytest.raises(frostfold.UnusableInput, match=cause):
        frostfold.optimize(program, checkpoint=make(tmp_path))


def test_weights_that_share_memory_only_in_the_checkpoint_are_parted(tmp_path):
    model, zeros = Model(lambda m, x: x + m.count.add_(1) * m.k, count=torch.zeros(3), k=torch.zeros(3)), torch.zeros(3)
    frostfold.optimize(export(model, randn(3)), tmp_path / "out.pt2", checkpoint={"count": zeros, "k": zeros})
    assert_behaves_like(model, frostfold.load(tmp_path / "out.pt2"), [(randn(3),)] * 2)
    assert not zeros.any()


def test_a_checkpoint_that_is_overwritten_during_the_run_is_noticed(tmp_path, program):
    first, second = (saved(language_model().state_dict(), tmp_path / name) for name in ("a.pt", "b.pt"))

    def overwrite(step):
        if step == "Rewriting":
            with first.open("r+b") as file:
                file.write(second.read_bytes())

    with pytest.raises(frostfold.UnusableInput, match=r"a\.pt changed while it was in use"):
        frostfold.optimize(program, tmp_path / "out.pt2", checkpoint=first, progress=overwrite)
    assert not (tmp_path / "out.pt2").exists()
