"""`make test-gpu`. The usual suite runs some of these with the CPU as the device, so that they are known to work."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import frostfold
from frostfold.graph.devices import full_precision
from frostfold.runtime.cuda_capture import CudaGraph
from sample_models import Sample, build
from sample_models.hub import Adapter
from tests.support import Model, assert_close, batch_norm, conv, export, randn

gpu = pytest.mark.gpu
GPU = "cuda:0"


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=gpu)])
def device(request):
    return request.param


def adapters(count, width):
    return nn.Sequential(*(Adapter(nn.Linear(width, width), dora=True) for _ in range(count))).eval()


def assert_runs_like(model, result, path, device, call, tolerance=2e-4):
    """Twice, since the second call of a loaded module is its first replay."""
    assert (result.report.verification.device, result.report.warnings) == (device, [])
    modules = torch.export.load(path).module(), result.program.module(), frostfold.load(path)
    with full_precision(torch.device(device)):  # not around an export, which raises under it
        for module in modules * 2:
            assert_close(call(module), call(model.to(device)), tolerance)


def test_constants_from_the_device_agree_with_those_from_the_cpu(tmp_path, device):
    program = export(adapters(1, 128), randn(1, 128))
    for name, where in (("host", "cpu"), ("device", device)):
        with torch.backends.flags(fp32_precision="tf32"):
            result = frostfold.optimize(program, tmp_path / f"{name}.pt2", device=where)
        assert result.report.verification.device == "cpu"
    folded = (load_file(tmp_path / f"{name}.safetensors") for name in ("host", "device"))
    torch.testing.assert_close(*folded, rtol=1e-5, atol=1e-6)


def padded_attention(m, x, padding):
    x = m.norm(m.conv(x)).relu().flatten(2).mT
    q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in m.qkv)
    scores = q @ k.mT + padding[:, None, None].float() * torch.finfo().min
    return (scores.softmax(-1) @ v).sum(1) * m.gate(x).sum(-1, keepdim=True) * m.norm.bias[:8].sin()


@pytest.mark.parametrize(
    ("is_moved", "options", "tolerance"),
    [
        (False, {}, 2e-4),
        (True, {"exact": True}, 2e-4),
        pytest.param(False, {"exact": True}, 2e-4, marks=gpu),
        pytest.param(True, {}, 2e-4, marks=gpu),
        pytest.param(True, {"precision": "bf16", "max_error": 0.1}, 0.1, marks=gpu),
        pytest.param(False, {"precision": "fp16"}, 0.02, marks=gpu),
    ],
)
def test_convs_and_attention_with_a_row_of_padding(tmp_path, device, is_moved, options, tolerance):
    qkv = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    model = Model(padded_attention, conv=conv(out_channels=16), norm=batch_norm(16), qkv=qkv, gate=nn.Linear(16, 2))
    inputs, home = (randn(2, 4, 3, 3), torch.arange(18).view(2, 9) > 6), "cpu" if is_moved else device
    source = export(model.to(home), *(x.to(home) for x in inputs))
    target = torch.device(device).type if is_moved else "portable"
    result = frostfold.optimize(source, path := tmp_path / "out.pt2", target=target, **options)
    assert_runs_like(model, result, path, device, lambda run: run(*(x.to(device) for x in inputs)), tolerance)


@gpu
@pytest.mark.parametrize("name", ["demo", "seeded-resnet", "seeded-decoder"])
@pytest.mark.parametrize(("exported_on", "target"), [(GPU, "portable"), (GPU, "cuda"), ("cpu", "cuda")])
def test_sample_models(tmp_path, name, exported_on, target):
    sample = build(name)
    source = Sample(
        sample.module.to(exported_on), {key: x.to(exported_on) for key, x in sample.inputs.items()}
    ).export()
    result = frostfold.optimize(source, path := tmp_path / "out.pt2", target=target)
    inputs = {key: value.flip(-1).to(GPU) for key, value in sample.inputs.items()}
    assert_runs_like(sample.module, result, path, GPU, lambda run: run(**inputs))
    assert frostfold.bench(path, seconds=0).timings[0].calls


@gpu
def test_weights_stream_through_the_gpu(tmp_path):
    model = Model(
        lambda m, x: sum((x @ w.sin()).relu() for w in m.weights),
        weights=nn.ParameterList(randn(2048, 2048) for _ in range(24)),
    )
    program = export(model, randn(1, 2048))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    frostfold.optimize(program, tmp_path / "out.pt2", device=GPU, skip="merge-siblings", verify=False)
    assert 0 < torch.cuda.max_memory_allocated() - before < 6 * 4 * 2048**2


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], CudaGraph.replay
    monkeypatch.setattr(CudaGraph, "replay", lambda *args: made.append(1) or replay(*args))
    return made


def loaded(folder, model, x, **options):
    torch.export.save(export(model, x), folder / "model.pt2")
    return frostfold.load(folder / "model.pt2", **options)


@gpu
@pytest.mark.parametrize(("engine", "expected"), [("auto", 32), ("torch", 0)])
def test_replays_from_several_threads_and_streams_keep_their_outputs(tmp_path, replays, engine, expected):
    model, inputs = adapters(2, 64).to(GPU), randn(32, 1, 64, device=GPU)
    module = loaded(tmp_path, model, inputs[0], engine=engine)
    module(inputs[0])
    torch.cuda.synchronize()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return module(x)

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, inputs))
    torch.cuda.synchronize()
    assert len(replays) == expected
    assert_close(torch.stack(outputs), model(inputs).detach())


@gpu
@pytest.mark.filterwarnings("ignore:This program runs op by op")
@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_program_that_waits_for_the_host_leaves_torch_as_it_was(tmp_path, monkeypatch, replays, is_noticed):
    if not is_noticed:
        monkeypatch.setattr("frostfold.runtime.cuda_capture._waits_for_the_host", lambda run: False)
    model, x = Model(lambda m, x: x.masked_fill(x < 0, x.mean())), randn(8, device=GPU)
    module, stream = loaded(tmp_path, model, x), torch.cuda.current_stream()
    for _ in range(2):
        assert_close(module(x), model(x))
    assert (replays, torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()) == ([], stream, 0)
    assert randn(8, device=GPU).isfinite().all()
    torch.cuda.empty_cache()


@gpu
def test_a_loaded_module_goes_into_the_callers_own_graph(tmp_path):
    model, x, graph = adapters(1, 64).to(GPU), randn(1, 64, device=GPU), torch.cuda.CUDAGraph()
    module = loaded(tmp_path, model, x)
    module(x)
    with torch.cuda.graph(graph):
        result = module(x)
    x.normal_()
    graph.replay()
    assert_close(result, model(x).detach())
