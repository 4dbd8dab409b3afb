"""Each damaged or mistaken file gets one line that names the cause and the cure, from every command."""

import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import frostfold
from tests.files.tampering import DECODING, EVERY_COMMAND, add, assert_refused, edit, edit_text
from tests.support import export, randn

READING_WEIGHTS = [line for line in EVERY_COMMAND if line != "inspect MODEL"]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


def flip_a_bit(path, offset=5000):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def remove(member):
    return lambda path: edit(path, member, lambda _: None)


def only_compiled_code(path):
    remove("models/model.json")(path)
    add(path, "data/aotinductor/model/model.so", b"\x7fELF")


def torchscript(path):
    """By hand, since the newest torch cannot write one."""
    torch.save({}, path)
    add(path, "constants.pkl", b"")


def zipped_whole(path):
    content = path.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pt2", content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "cut short"),
        (lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        (lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch"), "ONNX"),
        (lambda path: torch.save({"w": randn(1)}, path), "checkpoint"),
        (torchscript, "TorchScript"),
        (lambda path: save_file({"w": randn(1)}, path), "safetensors file"),
        (only_compiled_code, "AOTInductor"),
        (zipped_whole, "Unzip it"),
        (remove("weight_0"), "weight_0' is missing"),
        (remove("weights_config.json"), "config.json' is missing"),
        (remove("models/model.json"), "model.json' is missing"),
        (remove("archive_format"), "archive_format' is missing"),
        (lambda path: edit(path, "weight_0", lambda data: data[:64]), "too little data for 'linear.weight'"),
        (lambda path: edit(path, "models/model.json", lambda _: b""), "model.json' is empty"),
        (lambda path: edit(path, "models/model.json", lambda text: text[:99]), "damaged"),
        (lambda path: edit(path, "", bytes, zipfile.ZIP_BZIP2), "Zip it again"),
        (lambda path: edit_text(path, '"major": 8', '"major": 9'), "Upgrade"),
        (lambda path: edit(path, "archive_version", lambda _: b"1"), "archive version (1) from a newer torch"),
        (lambda path: edit_text(path, '"dtype": 7', '"dtype": 77'), "dtype (number 77) from a newer torch"),
        (lambda path: path.write_bytes(b"GGUF\x03"), "GGUF"),
    ],
)
def test_every_command_names_the_cause(source, damage, message):
    damage(source)
    assert_refused(source, message)


def test_a_flipped_bit_is_found_by_all_that_read_weights(source):
    flip_a_bit(source)
    assert_refused(source, "fails its checksum", READING_WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit(path, "weight_0", lambda _: b""), "holds no data for linear.weight"),
        (lambda path: edit_text(path, "aten.mul.Tensor", "mine.mul.default"), "--import"),
        (lambda path: edit_text(path, "aten.mul.Tensor", "aten.mul.newer"), "Upgrade torch"),
    ],
)
def test_what_only_running_needs_is_named(source, damage, message):
    damage(source)
    assert_refused(source, message, DECODING)


def of_another_program(path):
    frostfold.optimize(export(nn.Linear(2, 2), randn(2)), other := path.with_name("other.pt2"))
    other.with_suffix(".safetensors").replace(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (flip_a_bit, "checksum"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        (lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        (of_another_program, "another program"),
    ],
)
def test_external_weights_must_be_the_right_ones(source, damage, message):
    frostfold.optimize(source, output := source.with_name("out.pt2"), weights="external")
    damage(source.with_name("out.safetensors"))
    assert_refused(output, message, READING_WEIGHTS if damage in (flip_a_bit, Path.unlink) else EVERY_COMMAND)


def test_a_graph_only_file_can_be_inspected_without_its_weights(source):
    frostfold.optimize(source, output := source.with_name("out.pt2"), weights="external")
    output.with_suffix(".safetensors").unlink()
    assert frostfold.inspect(output).weights == 2
