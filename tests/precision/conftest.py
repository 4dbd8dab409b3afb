import pytest
import torch
from safetensors.torch import save_file

import frostfold
from frostfold.precision.sensitivity import Sensitivity
from frostfold.targets import tuning
from tests.support import save


@pytest.fixture(autouse=True)
def narrower_is_faster(request, monkeypatch):
    """Without it `auto` would change nothing: on small layers, or without bf16 and VNNI, fp32 measures fastest."""
    if "real_timings" not in request.fixturenames:
        monkeypatch.setattr(Sensitivity, "_microseconds", lambda *_: {"fp32": 100.0, "bf16": 50.0, "int8": 25.0})
        monkeypatch.setattr(tuning.Tuner, "measure", lambda self, key, set_up: dict.fromkeys(set_up(), 1.0))


@pytest.fixture
def real_timings():
    """Turns `narrower_is_faster` off."""


@pytest.fixture
def saved_inputs(tmp_path):
    def write(make, count=8, name="inputs"):
        (tmp_path / name).mkdir()
        for index in range(count):
            save_file({"inputs_0": make()}, tmp_path / name / f"{index}.safetensors")
        return tmp_path / name

    return write


@pytest.fixture
def lowered(tmp_path, saved_inputs):
    """The report, and the written file in stock torch and under `frostfold.load`."""

    def run(model, make, precision, dynamic=None, **options):
        source, output = save(tmp_path, model, make(), dynamic=dynamic), tmp_path / "out.pt2"
        options = {"inputs": saved_inputs(make), "max_error": 0.05} | options
        report = frostfold.optimize(source, output, precision=precision, **options).report
        return report, torch.export.load(output).module(), frostfold.load(output)

    with torch.no_grad():
        yield run
