"""Each unusable file gets an error that names the cause, runs none of its content, and costs the user nothing."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.archive import writer
from tests.support import Model, export, randn, save


@pytest.fixture
def source(tmp_path):
    return save(
        tmp_path, Model(lambda m, x: m.linear(x) * 2, linear=nn.Linear(64, 64)), randn(3, 64), dynamic=[{0: Dim("n")}]
    )


def edit(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if (content := change(content) if name.endswith(member) else content) is not None:
                archive.writestr(name, content)


def edit_text(path, old, new, member="models/model.json"):
    def change(content):
        assert old.encode() in content
        return content.replace(old.encode(), new.encode())

    edit(path, member, change)


def flip_a_bit(path, offset=5000):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch"), "ONNX"),
        (lambda path: torch.save({"w": randn(1)}, path), "checkpoint"),
        (lambda path: save_file({"w": randn(1)}, path), "safetensors file"),
        (flip_a_bit, "checksum"),
        (lambda path: edit(path, "weight_0", lambda _: b""), "holds no data for linear.weight"),
        (lambda path: edit(path, "weight_0", lambda _: None), "is missing"),
        (lambda path: edit(path, "models/model.json", lambda text: text[:99]), "damaged"),
        (lambda path: edit(path, "models/model.json", lambda _: None), "model.json. is missing"),
        (lambda path: edit_text(path, '"major": 8', '"major": 9'), "Upgrade"),
        (lambda path: edit_text(path, "aten.mul.Tensor", "mine.mul.default"), "--import"),
        (lambda path: edit_text(path, '"use_pickle": false', '"use_pickle": true', "weights_config.json"), "pickled"),
    ],
)
def test_the_cause_is_named_and_nothing_is_written(source, damage, message):
    damage(source)
    with pytest.raises(frostfold.UnusableInput, match=message) as raised:
        frostfold.optimize(source, source.with_name("out.pt2"))
    assert "\n" not in str(raised.value)
    assert set(source.parent.iterdir()) <= {source}


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_sample_inputs_are_not_unpickled(source):
    marker, buffer = source.with_name("marker"), io.BytesIO()
    torch.save(((Marker(marker),), {}), buffer)
    edit(source, "sample_inputs/model.pt", lambda _: buffer.getvalue())
    assert frostfold.optimize(source).report.verification.cases[0] == "made-up inputs"
    assert not marker.exists()
    pickle.loads(pickle.dumps(Marker(marker)))
    assert marker.exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expr_str": "', '"expr_str": "CODE or '),
        ('"expr_str": "', '"expr_str": "Max(\\"CODE\\", 1) + '),
        ('"guards_code": [', '"guards_code": ["CODE"'),
        ('"name": "inputs_0"', '"name": "inputs_0=CODE"'),
        ("torch.ops.aten.mul.Tensor", "torch.ops.aten.from_file.default"),
        ("torch.ops.aten.mul.Tensor", "torch.os.system"),
    ],
)
def test_text_that_torch_would_run_is_refused(source, old, new):
    marker = source.with_name("marker")
    edit_text(source, old, new.replace("CODE", json.dumps(f"open('{marker}', 'w')")[1:-1]))
    with pytest.raises(frostfold.UnusableInput, match="could run as code"):
        frostfold.load(source)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (flip_a_bit, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        (
            lambda path: (
                frostfold.optimize(export(nn.Linear(2, 2), randn(2)), path.with_name("b.pt2"))
                and path.with_stem("b").replace(path)
            ),
            "another program",
        ),
    ],
)
def test_external_weights_must_be_the_right_ones(source, damage, message):
    frostfold.optimize(source, source.with_name("out.pt2"), weights="external")
    damage(source.with_name("out.safetensors"))
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.load(source.with_name("out.pt2"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "message"), [("model.pt2", "is the input"), ("mine.pt2", "did not write"), ("no/out.pt2", "no folder")]
)
def test_the_users_own_files_are_never_overwritten(source, name, message):
    save_file({"w": randn(1)}, source.with_name("mine.safetensors"))
    before = snapshot(source.parent)
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.optimize(source, source.parent / name)
    assert snapshot(source.parent) == before


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left"), frostfold.UnusableInput), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_earlier_output(source, monkeypatch, fault, raised):
    frostfold.optimize(source, source.with_name("out.pt2"), exact=True)
    before = snapshot(source.parent)

    def fail(program):
        raise fault

    monkeypatch.setattr(writer, "_example_bytes", fail)
    with pytest.raises(raised):
        frostfold.optimize(source, source.with_name("out.pt2"))
    assert snapshot(source.parent) == before
