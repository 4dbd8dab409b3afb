"""`make test-gpu`"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import frostfold
from frostfold.graph.devices import full_precision
from frostfold.runtime import cuda_graph
from sample_models import Sample, build
from sample_models.hub import Adapter
from tests.support import Model, assert_close, export, randn

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_tf32_in_the_reference():
    with full_precision(torch.device("cuda")):
        yield


def adapters(count, width):
    return nn.Sequential(*(Adapter(nn.Linear(width, width), dora=True) for _ in range(count))).eval()


def test_constants_from_the_gpu_agree_with_those_from_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    program = export(adapters(2, 512), randn(1, 512))
    for device in ("cpu", "cuda"):
        report = frostfold.optimize(program, tmp_path / f"{device}.pt2", device=device).report
        assert report.verification.device == "cpu"
    torch.testing.assert_close(
        *(load_file(tmp_path / f"{d}.safetensors") for d in ("cpu", "cuda")), rtol=1e-5, atol=1e-6
    )


def test_weights_stream_through_the_gpu(tmp_path):
    model = Model(
        lambda m, x: sum((x @ w.sin()).relu() for w in m.weights),
        weights=nn.ParameterList(randn(2048, 2048) for _ in range(24)),
    )
    program = export(model, randn(1, 2048))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    frostfold.optimize(program, tmp_path / "out.pt2", device="cuda", skip="merge-siblings", verify=False)
    assert 0 < torch.cuda.max_memory_allocated() - before < 6 * 4 * 2048**2


@pytest.mark.parametrize("name", ["demo", "seeded-resnet", "seeded-decoder"])
@pytest.mark.parametrize(("exported_on", "target"), [("cuda", "portable"), ("cuda", "cuda"), ("cpu", "cuda")])
def test_the_result_runs_on_the_gpu(tmp_path, name, exported_on, target):
    sample = build(name)
    inputs = {key: value.to(exported_on) for key, value in sample.inputs.items()}
    result = frostfold.optimize(
        Sample(sample.module.to(exported_on), inputs).export(), tmp_path / "out.pt2", target=target
    )
    assert (result.report.verification.device, result.report.warnings) == ("cuda:0", [])
    inputs = {key: value.flip(-1).cuda() for key, value in inputs.items()}
    for module in (
        torch.export.load(tmp_path / "out.pt2").module(),
        result.program.module(),
        frostfold.load(tmp_path / "out.pt2"),
    ):
        assert_close(module(**inputs), sample.module.cuda()(**inputs), 2e-4)
    assert frostfold.bench(tmp_path / "out.pt2", seconds=0).timings[0].calls


def test_replays_from_several_threads_and_streams_keep_their_outputs(tmp_path, monkeypatch):
    model, replays, between = adapters(2, 64).cuda(), [], cuda_graph.CudaGraph.between
    frostfold.optimize(export(model, randn(1, 64).cuda()), tmp_path / "out.pt2", target="cuda")
    monkeypatch.setattr(cuda_graph.CudaGraph, "between", lambda *args: replays.append(1) or between(*args))
    module, inputs = frostfold.load(tmp_path / "out.pt2"), randn(32, 1, 64).cuda()
    module(inputs[0])
    torch.cuda.synchronize()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return module(x)

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, inputs))
    torch.cuda.synchronize()
    assert len(replays) == 33
    assert_close(torch.stack(outputs), model(inputs))
