"""An archive of several programs, or an exported folder, is one model."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export.pt2_archive._package import load_pt2, package_pt2
from typer.testing import CliRunner

import frostfold
from frostfold.runtime.engine.provider import Engine
from frostfold_cli.app import app
from tests.support import Model, assert_close, batch_norm, export, randn

WIDTH = 64


def both_methods():
    """`write` adds to a buffer that `read` only reads, so that by itself `read` could fold it. They share a layer."""
    members = {"layer": nn.Linear(WIDTH, WIDTH), "total": torch.zeros(WIDTH), "unused": torch.zeros(WIDTH)}
    write = Model(lambda m, x: m.layer(x) + m.total.add_(x.sum(0)) + m.unused, **members)
    read = Model(lambda m, x: m.norm(m.layer(x) + m.total * 2), **members, norm=batch_norm(WIDTH, dims=1))
    return {"write": write, "read": read}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    torch.manual_seed(0)
    folder, models = tmp_path_factory.mktemp("several"), both_methods()
    programs = {name: export(model, randn(3, WIDTH)) for name, model in models.items()}
    package_pt2(str(folder / "both.pt2"), exported_programs=programs, extra_files={"labels.txt": "a b"})
    (folder / "both/extra").mkdir(parents=True)
    for name, program in programs.items():
        torch.export.save(program, folder / f"both/{name}.pt2")
    components = {name: {"file": f"{name}.pt2"} for name in programs}
    (folder / "both/export.json").write_text(json.dumps({"export_format": "dynamo", "components": components}))
    (folder / "both/extra/vocabulary.txt").write_text("a b")
    return folder, models


@pytest.fixture
def models(made, tmp_path, monkeypatch):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    made[1]["write"].total.zero_()
    return made[1]


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def assert_share_state(loaded, models):
    for name in ("read", "write", "read", "write", "read"):
        x = randn(3, WIDTH)
        with torch.no_grad():
            assert_close(loaded[name](x), models[name](x))


@pytest.mark.parametrize("weights", ["both", "embedded", "external"])
@pytest.mark.parametrize(("source", "output"), [("both.pt2", "out.pt2"), ("both", "out")])
def test_every_program_is_optimized_and_state_stays_shared(models, tmp_path, source, output, weights):
    result = frostfold.optimize(source, output, weights=weights)
    assert {name: bool(each.report.verification) for name, each in result.programs.items()} == dict.fromkeys(
        models, True
    )
    assert "batch_norm" not in result.programs["read"].report.after.ops_by_kind
    assert "total" in result.programs["read"].program.state_dict
    assert_share_state(frostfold.load_all(output), models)
    assert not list(tmp_path.rglob(".*"))


def test_weights_in_common_are_stored_once_and_equal_ones_of_one_program_stay_apart(models):
    frostfold.optimize("both.pt2", "out.pt2", keep="*")
    with zipfile.ZipFile("out.pt2") as archive:
        sizes = [info.file_size for info in archive.infolist()]
    assert sizes.count(4 * WIDTH * WIDTH) == 1
    stored = load_file("out.safetensors")
    assert sum(tensor.shape == (WIDTH, WIDTH) for tensor in stored.values()) == 1
    contents = load_pt2("out.pt2")
    assert contents.extra_files["labels.txt"] == "a b"
    write, x = contents.exported_programs["write"].module(), randn(3, WIDTH)
    for _ in range(2):
        assert_close(write(x).detach(), models["write"](x).detach())


def test_packed_weights_are_held_once(models):
    def packed(module):
        engines = (each for each in module._executable.regions.values() if isinstance(each, Engine))
        return {each.data_ptr() for each in next(engines)._constants.values() if each.numel() >= WIDTH * WIDTH}

    loaded = frostfold.load_all("both")
    assert packed(loaded["read"]) == packed(loaded["write"]) != set()
    assert_share_state(loaded, models)
    with pytest.raises(RuntimeError, match="share their weights"):
        loaded["read"].load_state_dict(models["read"].state_dict())


@pytest.mark.parametrize(("source", "output"), [("both.pt2", "both.frozen.pt2"), ("both", "both.frozen")])
def test_every_command_covers_every_program(models, tmp_path, source, output):
    def by_program(line):
        return json.loads(run(f"{line} --json").stdout)["programs"]

    forbidden = run(f"check {source} --forbid batch_norm")
    assert (forbidden.exit_code, "read: batch_norm in norm" in forbidden.stdout) == (1, True)
    shown = run(f"optimize {source} --report report.md").stdout
    assert all(f"Program {name}" in shown and (tmp_path / f"report.{name}.md").exists() for name in models)
    assert run(f"check {output} --frozen --forbid batch_norm").exit_code == 0
    assert by_program(f"inspect {source}")["write"]["mutated"] == ["total"]
    assert by_program(f"inspect {source} --show-folded")["read"]["rewrites"]
    assert not by_program(f"diff {source} {output}")["read"]["identical"]
    assert by_program(f"bench {source} {output} --seconds 0").keys() == models.keys()
    assert by_program(f"split {source} -o halves").keys() == {path.name for path in tmp_path.glob("halves/*")}
    assert {case.partition(":")[0] for case in frostfold.verify(source, output).cases} == models.keys()


def test_a_difference_in_any_program_fails_verification(models):
    shutil.copytree("both", "other")
    torch.manual_seed(1)
    torch.export.save(export(both_methods()["read"], randn(3, WIDTH)), "other/read.pt2")
    verdict = frostfold.verify("both.pt2", "other")
    assert not verdict
    assert verdict.failure.startswith("read: ")
    with pytest.raises(frostfold.UnusableInput, match=r"holds write, read, and both.read\.pt2 holds model"):
        frostfold.verify("both", "both/read.pt2")


def test_a_call_for_one_program_refuses_several_and_takes_each_by_its_path(models):
    for call in (frostfold.load, frostfold.inspect, frostfold.preview, frostfold.split):
        with pytest.raises(frostfold.UnusableInput, match=r"several programs.*both\.pt2.read"):
            call("both.pt2")
    with pytest.raises(frostfold.UnusableInput, match="Did you mean 'read'"):
        frostfold.load("both.pt2/reed")
    assert run("optimize both.pt2/read").exit_code == 0
    x = randn(3, WIDTH)
    assert_close(torch.export.load("both.read.frozen.pt2").module()(x).detach(), models["read"](x).detach())


def test_a_folder_is_written_whole_or_not_at_all(models, tmp_path):
    def contents():
        return {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.glob("out/**/*.*")}

    frostfold.optimize("both", "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents()
    with pytest.raises(frostfold.UnusableInput, match=r"^read: --keep"):
        frostfold.optimize("both", "out", keep="add_")
    assert contents() == before
    frostfold.optimize("both", "out", weights="embedded")
    assert {name.rpartition("/")[2] for name in before.keys() - contents().keys()} == {"weights.safetensors"}
    assert (tmp_path / "out/extra/vocabulary.txt").read_text() == "a b"


@pytest.mark.parametrize(
    ("output", "message"), [("both/sub", "inside it"), (".", "has files in it"), ("out.pt2", "as a folder")]
)
def test_a_folder_is_not_written_over_something_else(models, output, message):
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.optimize("both", output)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"export_format": "onnx"}, "an export for onnx"),
        ({"components": {"read": {"file": "../both.pt2"}}}, "cannot be the name of a file"),
        ({"frostfold": {"files": ["../both.pt2"]}}, "cannot be the name of a file"),
        ({"components": {}}, "one file for each program"),
    ],
)
def test_a_bad_manifest_is_named(models, tmp_path, manifest, message):
    path = tmp_path / "both/export.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | manifest))
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.programs("both")
