"""A program moves between devices with its graph. Fake tensors stand in for the GPU."""

import io
import json
import zipfile
from dataclasses import replace

import torch

from frostfold.graph import marks
from frostfold.graph.nodes import aten, fake, is_tensor, walk
from frostfold.serialization import placement, serde, writer
from frostfold.serialization.exported import from_exported, to_exported
from tests.support import Model, assert_behaves_like, export, randn


def body(m, x):
    y = torch.cond(x.sum() > 0, lambda x: x + torch.ones(3, device=x.device), torch.cos, (x * m.w,))
    return y + aten.arange.default(3), x.to("cpu", torch.float64)


def for_cuda():
    """Its last result is meant to be on the host."""
    program = replace(from_exported(export(Model(body, w=torch.arange(3.0)), randn(3))), device="cuda:0")
    marks.DEVICE_OVERRIDE.set(program.user_outputs()[-1], "cpu")
    return program


def devices(program):
    """Of each node's value and of its device arguments."""
    found = {}
    for node in filter(is_tensor, walk(program.graph)):
        given = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, torch.device)]
        found[node.name] = [str(device) for device in (fake(node).device, *given)]
    return found


def test_every_value_and_device_argument_moves_unless_it_is_marked():
    found = devices(placement.with_own_devices(for_cuda()))
    assert found.pop("to") == ["cpu", "cpu"]
    assert found["arange"] == found["ones"] == ["cuda:0", "cuda:0"]
    assert {device for each in found.values() for device in each} == {"cuda:0"}


def test_an_op_without_a_device_argument_is_saved_with_one():
    nodes = serde.encode_graph(for_cuda())["graph"]["nodes"]
    (arange,) = (node for node in nodes if "arange" in node["target"])
    assert arange["inputs"][-1]["arg"] == {"as_device": {"type": "cuda", "index": 0}}


def test_bringing_it_to_the_cpu_finds_its_device_and_the_exceptions():
    placed = placement.with_own_devices(for_cuda())
    marks.DEVICE_OVERRIDE.remove(placed.user_outputs()[-1])
    back = placement.brought_to_cpu(replace(placed, device="cpu"))
    assert {device for each in devices(back).values() for device in each} == {"cpu"}
    assert [back.device_of(node) for node in back.user_outputs()] == ["cuda:0", "cpu"]
    run = to_exported(replace(back, device="cpu")).module()
    assert_behaves_like(Model(body, w=torch.arange(3.0)), run, [(randn(3),)])


def test_sample_inputs_are_saved_on_the_programs_device(tmp_path, monkeypatch):
    """The meta device stands in for one that this machine has."""
    program = replace(from_exported(export(Model(lambda m, x: x * 2), randn(3))), device="meta")
    monkeypatch.setattr(placement, "is_available", lambda device: True)
    writer.write(program, serde.encode_graph(program), (), set(), tmp_path / "out.pt2", "embedded")
    with zipfile.ZipFile(tmp_path / "out.pt2") as archive:
        (sample,), _ = torch.load(io.BytesIO(archive.read("model/data/sample_inputs/model.pt")))
        graph = json.loads(archive.read("model/models/model.json"))["graph_module"]["graph"]
    assert sample.device.type == graph["tensor_values"]["inputs_0"]["device"]["type"] == "meta"
