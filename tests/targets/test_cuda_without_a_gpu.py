"""All of the CUDA support that can be shown on a CPU. The rest is in tests/gpu."""

import io
import json
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.folding import evaluate
from frostfold.runtime import cuda_graph
from frostfold.serialization.exported import from_exported
from frostfold.serialization.reader import read
from frostfold.targets import cuda, tuning
from frostfold.targets.cuda import convs
from tests.support import Model, assert_close, batch_norm, conv, cube, export, randn, save

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these hold for a machine without a GPU")
CPU, CUDA = {"type": "cpu", "index": None}, {"type": "cuda", "index": 0}


def graph_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("model/models/model.json"))["graph_module"]["graph"]


def as_if_exported_on_cuda(path, on_cpu=()):
    """Rewrites every device in the file, except those of the named values."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive, pytest.MonkeyPatch.context() as patch:
        for name, content in members.items():
            if name.endswith(".json"):
                document = json.loads(content.replace(json.dumps(CPU).encode(), json.dumps(CUDA).encode()))
                if graph := document.get("graph_module", {}).get("graph"):
                    for value in on_cpu:
                        graph["tensor_values"][value]["device"] = CPU
                    for node in graph["nodes"]:
                        about = node["outputs"][0] if node["outputs"] else node["inputs"][0]["arg"]
                        for argument in node["inputs"]:
                            if about.get("as_tensor", {}).get("name") in on_cpu and "as_device" in argument["arg"]:
                                argument["arg"]["as_device"] = CPU
                content = json.dumps(document).encode()
            elif name.endswith("model.pt"):
                example, buffer = torch.load(io.BytesIO(content)), io.BytesIO()
                patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
                torch.save(example, buffer)
                content = buffer.getvalue()
            archive.writestr(name, content)
    return path


def network():
    def body(m, x):
        y = m.norm(m.first(x)).relu()
        return (m.second(y) + x).relu() + torch.rand(4, device=x.device) * torch.arange(4, device=x.device)

    return Model(body, first=conv(), norm=batch_norm(), second=conv())


def devices_in(path):
    with zipfile.ZipFile(path) as archive:
        text = b"".join(
            archive.read(name) for name in archive.namelist() if name.endswith(("model.json", "config.json"))
        )
    return {device["type"] for device in (CPU, CUDA) if json.dumps(device).encode() in text}


def test_a_cuda_export_is_optimized_and_verified_here_and_stays_a_cuda_program(tmp_path):
    source = as_if_exported_on_cuda(save(tmp_path, network(), cube()))
    with pytest.raises((RuntimeError, AssertionError)):
        torch.export.load(source)
    report = frostfold.optimize(source, tmp_path / "out.pt2").report
    assert (report.verification.cases[0], report.verification.device) == ("the example", "cpu")
    assert report.after.ops_by_kind.keys().isdisjoint({"batch_norm", "arange"})
    assert devices_in(tmp_path / "out.pt2") == {"cuda"}
    assert b"cuda:0" in bytes(read(tmp_path / "out.pt2").interface.stored_example)
    assert frostfold.verify(source, tmp_path / "out.pt2")
    with pytest.raises(frostfold.UnusableInput, match="0 CUDA devices"):
        frostfold.load(tmp_path / "out.pt2")
    with pytest.raises(frostfold.UnusableInput, match="needs a CPU program"):
        frostfold.optimize(source, target="cpu")


def test_values_on_the_host_stay_there_and_copies_of_constants_go(tmp_path):
    def body(m, x):
        return (x * torch.arange(3.0).to("cpu", torch.float32)).to("cpu", torch.float32).sin()

    source = as_if_exported_on_cuda(save(tmp_path, Model(body), randn(3)), on_cpu=["arange", "to_1", "sin"])
    frostfold.optimize(source, tmp_path / "out.pt2")
    graph = graph_of(tmp_path / "out.pt2")
    places = {name: meta["device"]["type"] for name, meta in graph["tensor_values"].items()}
    assert places == {"b_to_folded": "cuda", "inputs_0": "cuda", "mul": "cuda", "to_1": "cpu", "sin": "cpu"}
    assert {"as_device": CPU} in [argument["arg"] for argument in graph["nodes"][-2]["inputs"]]


def test_the_target_makes_a_cuda_program_from_a_cpu_export(tmp_path):
    model = Model(lambda m, x: m.a(x) * m.b(x) + torch.rand(4), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    report = frostfold.optimize(save(tmp_path, model, randn(2, 4)), tmp_path / "out.pt2", target="cuda").report
    assert (report.after.ops_by_kind["linear"], devices_in(tmp_path / "out.pt2")) == (1, {"cuda"})


def test_the_target_refuses_cpu_kernels(tmp_path, onednn_wins):
    frostfold.optimize(export(network(), cube()), tmp_path / "cpu.pt2", target="cpu")
    with pytest.raises(frostfold.UnusableInput, match="only on the CPU"):
        frostfold.optimize(tmp_path / "cpu.pt2", target="cuda")


@pytest.fixture
def pretend_cudnn(monkeypatch):
    """cuDNN's fused ops, by their definition, and a tuner that reports the costs that a test sets."""
    costs, set_up_calls = {}, convs.calls_to_time
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_relu", lambda x, w, b, *rest: F.conv2d(x, w, b, *rest).relu(), "CPU")
        library.impl(
            "cudnn_convolution_add_relu", lambda x, w, z, a, b, *rest: (F.conv2d(x, w, b, *rest) + a * z).relu(), "CPU"
        )
        monkeypatch.setattr(cuda, "is_available", lambda device: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "pretend")
        monkeypatch.setattr(convs, "calls_to_time", lambda problem, device: set_up_calls(problem, "cpu"))
        monkeypatch.setattr(
            tuning, "race", lambda calls: {name: calls[name][0]() or costs.get(name, 9.0) for name in calls}
        )
        monkeypatch.setattr(tuning.Tuner, "save", lambda self: None)
        yield costs


@pytest.mark.parametrize("winner", ["channels-first", "channels-first fused", "channels-last", "channels-last fused"])
def test_convs_take_the_layout_and_fusion_that_measured_fastest(tmp_path, pretend_cudnn, winner):
    pretend_cudnn[winner] = 1.0
    report = frostfold.optimize(export(network(), cube()), tmp_path / "out.pt2", target="cuda").report
    assert (report.warnings, {choice.stored for choice in report.kernels}) == ([], {f"cuDNN {winner}"})
    assert ({"cudnn_convolution_relu", "cudnn_convolution_add_relu"} <= report.after.ops_by_kind.keys()) == (
        "fused" in winner
    )
    kernels = [tensor for tensor in read(tmp_path / "out.pt2").tensors.values() if tensor.dim() == 4]
    assert [tensor.is_contiguous() for tensor in kernels] == ["first" in winner] * 2


@pytest.mark.parametrize(
    ("body", "dynamic", "expected"),
    [
        (lambda m, x: (x * m.w).relu_(), None, True),
        (lambda m, x: x * m.w, [{0: Dim("n")}], False),
        (lambda m, x: x * m.w.add_(1), None, False),
        (lambda m, x: x.mul_(2) + 1, None, False),
        (lambda m, x: (x + 1, x[0]), None, False),
        (lambda m, x: x + torch.rand(3), None, False),
        (lambda m, x: x[x > 0], None, False),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), None, False),
    ],
)
def test_what_may_be_replayed(body, dynamic, expected):
    assert (
        cuda_graph.can_replay(from_exported(export(Model(body, w=randn(3)), randn(2, 3), dynamic=dynamic))) == expected
    )


class PretendGraph:
    """Like a CUDA graph, it reads the buffers that it was captured with, and overwrites its outputs."""

    def __init__(self, run, inputs, device):
        self.run, self.outputs = lambda: run(*inputs), run(*inputs)

    def between(self, fill, drain):
        fill()
        for output, value in zip(self.outputs, self.run(), strict=True):
            output.copy_(value)
        return drain()


def test_a_replay_never_overwrites_earlier_outputs_nor_casts_an_input(monkeypatch):
    monkeypatch.setattr(cuda_graph, "CudaGraph", PretendGraph)
    run, inputs = cuda_graph.Replay(lambda x, k: [x * k], [randn(3), 2]), [randn(3), randn(3), randn(3).double()]
    for (output,), x in zip([run(x, 2) for x in inputs], inputs, strict=True):
        assert_close(output, 2 * x)


def test_running_out_of_memory_is_one_clear_error(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(evaluate, "map_aggregate", exhausted)
    with pytest.raises(frostfold.UnusableInput, match="out of memory"):
        frostfold.optimize(export(network(), cube()), tmp_path / "out.pt2")
    assert list(tmp_path.iterdir()) == []


def test_an_operand_that_must_stay_on_the_cpu_is_refused():
    model = Model(lambda m, x: torch.ops.aten._pack_padded_sequence(x, torch.tensor([2, 1]), False)[0])
    with pytest.raises(frostfold.UnusableInput, match="stays on the CPU"):
        frostfold.optimize(export(model, randn(2, 2, 3)), target="cuda")
