"""What users export comes back with the same interface, in every way of storing weights."""

import dataclasses
import json
import subprocess
import sys
import textwrap
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.files import layout
from tests.support import Model, assert_behaves_like, batch_norm, conv, cube, export, like, randn, save

MODES = ["both", "embedded", "external"]


def network():
    layer = conv().to(memory_format=torch.channels_last)
    model = Model(
        lambda m, x: m.norm(m.conv(x)) * m.calls.add_(1) + m.tied.weight.sum() * x, conv=layer, norm=batch_norm()
    )
    model.tied = nn.Linear(4, 4)
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    return model


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_writes_its_files_and_loads(tmp_path, mode):
    model = network()
    frostfold.optimize(save(tmp_path, model, cube()), tmp_path / "out.pt2", weights=mode)
    expected = {"model.pt2", "out.pt2"} | ({"out.safetensors"} if mode != "embedded" else set())
    assert {path.name for path in tmp_path.iterdir()} == expected
    assert_behaves_like(model, frostfold.load(tmp_path / "out.pt2"), [(cube(),), (cube(),)])


def test_the_safetensors_file_holds_the_same_weights(tmp_path):
    frostfold.optimize(save(tmp_path, network(), cube()), tmp_path / "out.pt2")
    program, stored = torch.export.load(tmp_path / "out.pt2"), load_file(tmp_path / "out.safetensors")
    assert stored.keys() == {"conv.weight_folded", "conv.bias_folded", "tied.weight_folded", "calls"}
    torch.testing.assert_close(stored, program.state_dict | program.constants, rtol=0, atol=0)


def test_stock_torch_refuses_a_graph_only_file(tmp_path):
    frostfold.optimize(save(tmp_path, network(), cube()), tmp_path / "out.pt2", weights="external")
    with pytest.raises(RuntimeError):
        torch.export.load(tmp_path / "out.pt2")
    with pytest.raises(RuntimeError, match=r"open it with frostfold\.load"):
        torch.export.pt2_archive._package.load_pt2(str(tmp_path / "out.pt2"))


@pytest.mark.parametrize("mode", ["embedded", "external"])
@pytest.mark.parametrize(
    "weight",
    [
        lambda: randn(3, 2).bfloat16(),
        lambda: randn(3, 2, dtype=torch.complex128),
        lambda: randn(3, 2) > 0,
        lambda: randn(3, 2).to(torch.float8_e4m3fn),
        lambda: torch.arange(6).view(3, 2).to(torch.uint16),
        lambda: randn(2, 3).T,
        lambda: randn(2).expand(3, 2),
        lambda: randn(9, 9)[1:4, 2:6:2],
        lambda: randn(0, 3, 2),
        lambda: randn(()),
    ],
)
def test_every_kind_of_tensor_is_stored(tmp_path, weight, mode):
    model = Model(lambda m, x: x * m.weight.to(torch.complex128), weight=weight())
    frostfold.optimize(export(model, randn(2)), tmp_path / "out.pt2", weights=mode, keep="weight")
    assert_behaves_like(model, frostfold.load(tmp_path / "out.pt2"), [(randn(2),)])


def test_a_weight_may_have_the_name_that_safetensors_keeps_for_itself(tmp_path):
    model = Model(lambda m, x: x * m.__metadata__, __metadata__=randn(3))
    frostfold.optimize(export(model, randn(3)), tmp_path / "out.pt2", weights="external")
    assert list(load_file(tmp_path / "out.safetensors")) == [".__metadata__"]
    assert_behaves_like(model, frostfold.load(tmp_path / "out.pt2"), [(randn(3),)])


def test_tied_weights_are_stored_once(tmp_path):
    words, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    head.weight = words.weight
    source = save(tmp_path, Model(lambda m, ids: m.head(m.words(ids)), words=words, head=head), torch.arange(4))
    report = frostfold.optimize(source, tmp_path / "out.pt2").report
    assert report.before.weight_bytes == report.after.weight_bytes == frostfold.inspect(source).weight_bytes == 1600
    assert len(load_file(tmp_path / "out.safetensors")) == 1


class Keywords(nn.Module):
    def forward(self, input, pair, *, scale, mode="sum", extra=None):
        assert input.shape[0] % 3 == 0
        return {
            "sum": input * scale + pair["a"][:1] + torch.arange(2),
            "count": input.shape[0],
            "nothing": None,
            "mode": 3,
        }


def test_keywords_ranges_and_guards_survive(tmp_path):
    def call(rows, other=4):
        return (randn(rows, 2), {"a": randn(other, 2)}), {"scale": 2.0, "mode": "sum"}

    shapes = {"input": {0: Dim.DYNAMIC}, "pair": {"a": {0: 2 * Dim("half", max=5)}}, "scale": None, "mode": None}
    torch.export.save(torch.export.export(Keywords(), *call(6), dynamic_shapes=shapes), tmp_path / "model.pt2")
    result = frostfold.optimize(tmp_path / "model.pt2", tmp_path / "out.pt2")
    assert result.report.verification.cases[3:] == ["input.0=3", "input.0=12", "pair_a.0=10"]
    for module in (
        torch.export.load(tmp_path / "out.pt2").module(),
        result.program.module(),
        frostfold.load(tmp_path / "out.pt2"),
    ):
        args, kwargs = call(9, 10)
        torch.testing.assert_close(module(*args, **kwargs), Keywords()(*args, **kwargs))
        for args, kwargs in (call(7), call(6, 12), (call(6)[0], {"scale": 3.0, "mode": "sum"})):
            with pytest.raises((AssertionError, frostfold.InputRejected)):
                module(*args, **kwargs)


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    missing: torch.Tensor | None = None


torch.export.register_dataclass(Prediction, serialized_type_name="frostfold_tests.Prediction")


def test_an_output_class_need_not_be_installed(tmp_path):
    source = save(tmp_path, Model(lambda m, x: Prediction(x * m.w.exp()), w=randn(3)), randn(3))
    script = """
        import sys, torch, frostfold
        frostfold.optimize(sys.argv[1], sys.argv[2])
        output = frostfold.load(sys.argv[2])(torch.ones(3))
        assert output.logits is output["logits"] is output[0]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), source, tmp_path / "out.pt2"], check=True)
    for module in (torch.export.load(tmp_path / "out.pt2").module(), frostfold.load(tmp_path / "out.pt2")):
        assert type(module(randn(3))) is Prediction


def test_a_preserved_call_signature_does_not_get_in_the_way(tmp_path):
    model = network()
    program = torch.export.export(model, (cube(),), preserve_module_call_signature=("norm",))
    frostfold.optimize(program, tmp_path / "out.pt2")
    assert_behaves_like(model, torch.export.load(tmp_path / "out.pt2").module(), [(cube(),)])


def test_extra_files_and_other_programs_are_kept(tmp_path):
    other, x = Model(lambda m, x: x + m.w, w=randn(3)), randn(3)
    programs = {"model": export(network(), cube()), "other": export(other, x)}
    package = torch.export.pt2_archive._package
    package.package_pt2(str(tmp_path / "model.pt2"), exported_programs=programs, extra_files={"labels.txt": "café"})
    frostfold.optimize(tmp_path / "model.pt2", tmp_path / "out.pt2")
    contents = package.load_pt2(str(tmp_path / "out.pt2"))
    assert contents.extra_files["labels.txt"] == "café"
    assert_behaves_like(other, contents.exported_programs["other"].module(), [(x,)])


def test_a_recompressed_archive_under_an_odd_name_opens(tmp_path):
    with (
        zipfile.ZipFile(save(tmp_path, network(), cube())) as source,
        zipfile.ZipFile(tmp_path / "è x.zip", "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    assert frostfold.optimize(tmp_path / "è x.zip", tmp_path / "sortie été.pt2").report.verification.passed


@pytest.mark.parametrize("is_flat", [False, True], ids=["torch 2.8", "torch 2.6"])
def test_the_layouts_of_older_torch_open(tmp_path, is_flat):
    model = network()
    program = export(model, cube())
    parts = torch._export.serde.serialize.serialize(program)
    contents = (parts.exported_program, parts.state_dict, parts.constants, parts.example_inputs)
    names = layout.FLAT_ARCHIVE if is_flat else [f"old/{name}" for name in layout.FLAT_ARCHIVE.values()]
    others = (
        {"version": "8.2", "extra_files/note": "hi"}
        if is_flat
        else {"old/archive_format": "pt2", "old/extra/note": "hi"}
    )
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        for name, content in (dict(zip(names, contents, strict=True)) | others).items():
            archive.writestr(name, content)
    frostfold.optimize(tmp_path / "old.pt2", tmp_path / "out.pt2")
    extra = {"note": ""}
    assert_behaves_like(model, torch.export.load(tmp_path / "out.pt2", extra_files=extra).module(), [(cube(),)])
    assert extra["note"] == "hi"


def test_the_same_input_gives_the_same_bytes(tmp_path):
    source = save(tmp_path, network(), cube())
    for name in "ab":
        frostfold.optimize(source, tmp_path / f"{name}.pt2")
    for suffix in ("pt2", "safetensors"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


def test_format_one(tmp_path):
    """What frostfold adds to the two formats. Files that hold this must open in every later release."""
    frostfold.optimize(
        export(Model(lambda m, x: x + m.w, w=torch.arange(3.0)), randn(3)), tmp_path / "out.pt2", weights="external"
    )
    with zipfile.ZipFile(tmp_path / "out.pt2") as archive:
        recorded = json.loads(archive.read(f"model/{layout.PROVENANCE}"))
    assert recorded.items() >= {"format": 1, "source_weight_bytes": 12, "weights_checksum": "35ecef0f"}.items()


def test_an_exported_program_and_its_result_do_not_touch_each_other():
    model, x = network(), cube()
    program = export(model, x)
    before = str(program), {name: tensor.clone() for name, tensor in (program.state_dict | program.constants).items()}
    result = frostfold.optimize(program).program
    assert str(program) == before[0]
    torch.testing.assert_close(program.state_dict | program.constants, before[1])
    for tensor in (program.state_dict | program.constants).values():
        tensor.detach().zero_()
    assert_behaves_like(model, result.module(), [(x,), like((x,))])


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_sizes_that_go_through_functions_unknown_to_sympy_survive(tmp_path, is_saved_again):
    model = Model(lambda m, x: x.sum(1) / torch.sym_sqrt(x.shape[1]) * (x.shape[1] & 3))
    source, calls = save(tmp_path, model, randn(2, 5), dynamic=[{1: Dim("n")}]), [(randn(2, 5),), (randn(2, 7),)]
    if is_saved_again:
        torch.export.save(torch.export.load(source), source)
    frostfold.optimize(source, tmp_path / "out.pt2")
    frostfold.optimize(source, tmp_path / "pinned.pt2", pin="inputs_0.1=7")
    for module in (frostfold.load(tmp_path / "out.pt2"), torch.export.load(tmp_path / "out.pt2").module()):
        assert_behaves_like(model, module, calls)
    assert_behaves_like(model, frostfold.load(tmp_path / "pinned.pt2"), calls[1:])
