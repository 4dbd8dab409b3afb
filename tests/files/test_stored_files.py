"""Files from earlier releases keep opening. `make test-versions` adds those that other versions of torch wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import frostfold
from frostfold.common.options import Options
from frostfold.serialization.sources import open_source
from frostfold.verification.compare import relative_error
from tests.stored_files import INTEGERS, VARIANTS, image, network, self_rounding_network, wide_network, words, write
from tests.support import assert_behaves_like

FORMAT_1, FORMAT_2 = sorted(Path(__file__).with_name("released").iterdir())
EXCHANGED = sorted(Path(os.environ["FROSTFOLD_EXCHANGE"]).iterdir()) if "FROSTFOLD_EXCHANGE" in os.environ else []
CALLS = [(image(),), (image(5, phase=1),)]


@pytest.fixture(scope="module", params=[Path("now"), FORMAT_1, *EXCHANGED], ids=lambda path: path.name)
def folder(request, tmp_path_factory):
    if request.param in EXCHANGED:
        return request.param
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, folder) if request.param == FORMAT_1 else write(folder)
    return folder


@pytest.mark.parametrize("name", ["export", *VARIANTS])
def test_each_program_loads_and_is_optimized_again(folder, name, tmp_path):
    path, options = folder / f"{name}.pt2", VARIANTS.get(name, {})
    frostfold.optimize(path, tmp_path / "again.pt2")
    modules = [frostfold.load(path), frostfold.load(tmp_path / "again.pt2")]
    if options.get("weights") != "external":
        modules.append(torch.export.load(path).module())
    for module in modules:
        assert_behaves_like(network(), module, CALLS, tolerance=0.02 if "precision" in options else None)
    assert frostfold.inspect(path).mutated == ["calls"]
    assert frostfold.verify(folder / "export.pt2", path)


def test_a_file_without_new_marks_is_still_of_format_1(folder):
    unmarked = VARIANTS.keys() - {"int8"}
    assert {open_source(folder / f"{name}.pt2", Options()).provenance.format for name in unmarked} == {1}


@pytest.mark.parametrize("name", [*INTEGERS, "pt2e"])
def test_each_program_of_format_2_loads(name, tmp_path):
    shutil.unpack_archive(FORMAT_2, tmp_path)
    path, model = tmp_path / f"{name}.pt2", wide_network() if name in INTEGERS else self_rounding_network()
    assert open_source(path, Options()).provenance.format == 2
    for module in (frostfold.load(path), torch.export.load(path).module()):
        assert relative_error(model(words()).detach(), module(words()).detach()) <= INTEGERS.get(name, 1e-5)
    assert frostfold.verify(tmp_path / ("export.pt2" if name in INTEGERS else "pt2e-export.pt2"), path)


def test_the_safetensors_file_has_the_programs_weights(folder):
    stored = torch.export.load(folder / "both.pt2").state_dict
    torch.testing.assert_close(load_file(folder / "both.safetensors"), stored, rtol=0, atol=0)
    assert frostfold.diff(folder / "both.pt2", folder / "external.pt2").identical


def test_the_halves_run_by_their_manifest(folder):
    manifest, state = json.loads((folder / "halves/manifest.json").read_text()), network().state_dict()
    constant, main = (frostfold.load(folder / f"halves/{name}.pt2") for name in ("constant", "main"))
    values = constant(*(state[weight["name"]] for weight in manifest["weights"]))
    assert_behaves_like(network(), lambda x: main(*values, x), CALLS)
