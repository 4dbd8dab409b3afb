import pytest
import torch
from safetensors.torch import save_file

import frostfold
from frostfold.precision import costs
from tests.precision.models import WITH_VNNI
from tests.support import save


@pytest.fixture(autouse=True)
def estimate_for(monkeypatch):
    """Choices and warnings follow the processor, so tests name one."""

    def use(processor):
        monkeypatch.setattr(costs, "this_processor", lambda: processor)

    use(WITH_VNNI)
    return use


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
