"""CUDA programs and the CUDA target, as far as a CPU can show them. The rest is in tests/gpu."""

import io
import json
import re
import shutil
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import frostfold
from frostfold.folding import evaluate
from frostfold.graph.fake_mode import fake_tensor
from frostfold.graph.nodes import aten
from frostfold.runtime import codegen
from frostfold.runtime.cuda_graph import CudaGraphs
from frostfold.runtime.startup import start
from frostfold.serialization.placement import with_own_devices
from frostfold.serialization.reader import read
from frostfold.targets import cuda, tuning
from frostfold.targets.cuda import convs
from tests.support import Model, batch_norm, conv, cube, export, randn, save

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


@pytest.mark.parametrize("winner", ["channels-first", "channels-last"])
def test_convs_take_the_layout_that_measured_fastest(tmp_path, monkeypatch, winner):
    def race(calls):
        return {name: calls[name][0]() or (1.0 if name == winner else 9.0) for name in calls}

    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path))
    monkeypatch.setattr(cuda, "is_available", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "pretend")
    monkeypatch.setattr(convs, "finishing", lambda call, device: call)
    monkeypatch.setattr(convs, "calls_to_time", lambda problem, _, real=convs.calls_to_time: real(problem, "cpu"))
    monkeypatch.setattr(tuning, "race", race)
    source = export(network(), cube())
    report = frostfold.optimize(source, tmp_path / "out.pt2", target="cuda").report
    assert (report.warnings, {choice.stored for choice in report.kernels}) == ([], {f"cuDNN {winner}"})
    kernels = [tensor for tensor in read(tmp_path / "out.pt2").tensors.values() if tensor.dim() == 4]
    assert [tensor.is_contiguous() for tensor in kernels] == ["first" in winner] * 2

    with torch.backends.flags(fp32_precision="tf32"):
        frostfold.preview(source, target="cuda")
    assert len(list(tmp_path.glob("kernels-*"))) == 2


def has_cuda_kernel(op):
    """A build without CUDA registers no such kernel, but it ships the table that other builds are made from."""
    name = op.name().removeprefix("aten::")
    if name not in native_functions():
        return op.namespace == "prim"
    entry = native_functions()[name]
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        entry = native_functions()[delegate[1]]
    return "dispatch:" not in entry or bool(re.search(r"\bCUDA\b|Composite|ufunc_inner_loop", entry))


@cache
def native_functions():
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")}


def test_ops_without_a_cuda_kernel_are_known():
    assert all(map(has_cuda_kernel, (aten.add.Tensor, aten.linear.default, aten.mm.default)))
    assert not has_cuda_kernel(aten._scaled_dot_product_flash_attention_for_cpu.default)
    assert not has_cuda_kernel(torch.ops.mkldnn._linear_pointwise.default)


class KernelLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


def convs_and_attention(m, image, ids, padding):
    x = m.second(m.norm(m.first(image)).relu()).flatten(2).mT.repeat(1, 1, 2) + m.table(ids)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) + torch.arange(8, device=x.device)
    q, k, v = (layer(x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in m.qkv)
    weights = (q @ k.mT / 2).masked_fill(padding[:, None, None], torch.finfo().min).softmax(-1)
    return F.gelu(m.out((weights @ v).transpose(1, 2).flatten(2)))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """One model, as exported on each device, and its inputs."""
    folder, qkv = tmp_path_factory.mktemp("exports"), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    layers = {"first": conv(), "norm": batch_norm(), "second": conv(), "table": nn.Embedding(9, 8)}
    model = Model(convs_and_attention, **layers, qkv=qkv, out=nn.Linear(8, 8))
    inputs = cube(), torch.randint(9, (2, 16)), torch.rand(2, 16) > 0.7
    on_cpu = save(folder, model, *inputs)
    return {"cpu": on_cpu, "cuda": as_if_exported_on_cuda(shutil.copy(on_cpu, folder / "cuda.pt2")), "inputs": inputs}


@pytest.mark.parametrize("precision", ["original", "bf16", "fp16"])
@pytest.mark.parametrize(("exported_on", "target"), [("cuda", "portable"), ("cpu", "cuda")])
def test_the_loaded_result_runs_on_fake_cuda_tensors(tmp_path, monkeypatch, exports, exported_on, target, precision):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.delitem(codegen._BINDINGS, aten.contiguous.default)  # this binding looks for the real device
    frostfold.optimize(exports[exported_on], tmp_path / "out.pt2", target=target, precision=precision, verify=False)
    program, mode = with_own_devices(read(tmp_path / "out.pt2")), FakeTensorMode()

    def on_cuda(tensor):
        return fake_tensor(mode, tensor.shape, tensor.stride(), tensor.dtype, torch.device("cuda:0"))

    program.tensors = {node: on_cuda(tensor) for node, tensor in program.tensors.items()}
    executable = start(program, "auto")
    assert [type(provider) for provider in executable.regions.values()] == [CudaGraphs]
    assert start(program, "torch").regions == {}
    with mode, KernelLog() as log:
        result = executable(tuple(map(on_cuda, exports["inputs"])), {})
    assert (result.device.type, result.dtype, result.shape) == ("cuda", torch.float32, (2, 16, 8))
    assert len(log.ops) > 10
    assert [op for op in log.ops if not has_cuda_kernel(op)] == []


@pytest.mark.parametrize("precision", ["int8", "auto"])
@pytest.mark.parametrize(("exported_on", "target"), [("cuda", "portable"), ("cpu", "cuda")])
def test_precisions_that_only_the_cpu_has_are_refused(exports, exported_on, target, precision):
    with pytest.raises(frostfold.UnusableInput, match="On a GPU, use bf16 or fp16"):
        frostfold.optimize(exports[exported_on], target=target, precision=precision, inputs=[exports["inputs"]])


def test_an_export_from_another_device_stays_there_and_the_target_refuses_it(tmp_path, monkeypatch):
    monkeypatch.setitem(CUDA, "type", "xpu")
    source = as_if_exported_on_cuda(save(tmp_path, nn.ReLU(), randn(2)))
    assert frostfold.optimize(source, tmp_path / "out.pt2").report.verification.device == "cpu"
    assert devices_in(tmp_path / "out.pt2") == {"xpu"}
    with pytest.raises(frostfold.UnusableInput, match="runs on xpu:0"):
        frostfold.optimize(source, target="cuda")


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
