"""The decoder builds the graph that stock torch does, and imports less."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map

import frostfold
from frostfold.graph.nodes import fake, walk
from frostfold.serialization.reader import read
from tests.files.tampering import edit_json, edit_text
from tests.support import Model, assert_behaves_like, randn, save


def literals(m, x):
    y = F.gelu(x.to(torch.float64), approximate="tanh").clamp(min=-torch.inf) * (1 + 2j)
    z = F.interpolate(x[None], scale_factor=2.0).contiguous(memory_format=torch.contiguous_format)
    return y[:, torch.arange(2)], z, torch.empty(2).uniform_(0.0, 2.0), None, 3


def several_results(m, x):
    first, _ = x.chunk(2, 1)
    return first, x.max(1).indices, x.split(9)[0], m.layers[:1](x)


def regions(m, x):
    with torch.no_grad():
        y = x.exp()
    return torch.cond(y.sum() > 0, lambda y: (y.sin(), y * 2), lambda y: (y.cos(), y + 1), (y,))


def sizes_from_data(m, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return x[x > 0] * 2, torch.zeros(count + x.shape[0] // 2), x.mean().item() * 2


def described(module):
    def value(item):
        return (str(item.shape), str(item.stride()), item.dtype) if torch.is_tensor(item) else str(item)

    calls = (node for node in walk(module.graph) if node.op == "call_function")
    keys = ("nn_module_stack", "stack_trace", "torch_fn", "unbacked_bindings")
    return [
        (node.target, str(node.args), str(dict(node.kwargs)), tree_map(value, fake(node)), *map(node.meta.get, keys))
        for node in calls
    ]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("body", [literals, several_results, regions, sizes_from_data])
def test_the_graph_is_the_one_that_stock_torch_reads(tmp_path, body, is_dynamic):
    model = Model(body, layers=nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    path = save(tmp_path, model, randn(6, 4), dynamic=[{0: 2 * Dim("n", min=2, max=9)}] if is_dynamic else None)
    stock, program = torch.export.load(path), read(path)
    assert described(program.module) == described(stock.graph_module)
    assert program.signature() == stock.graph_signature
    assert program.interface.ranges == stock.range_constraints


def test_a_static_program_is_read_without_dynamo_or_sympy(tmp_path):
    script = """
import sys
from pathlib import Path
from frostfold.serialization.reader import read
values = [node.meta["val"] for node in read(Path(sys.argv[1])).graph.nodes]
assert (values[-2].shape, values[-2].device.type, values[-2].is_contiguous()) == ((2, 3), "cpu", True)
assert not {"sympy", "torch._dynamo", "torch._inductor"} & sys.modules.keys()
assert values[-2].t().stride() == (1, 3)
"""
    subprocess.run([sys.executable, "-c", script, save(tmp_path, nn.Linear(4, 3), randn(2, 4))], check=True)


@pytest.fixture
def scaled(tmp_path):
    model = Model(lambda m, x: torch.add(x, x.sum(1, True), alpha=3))
    return model, save(tmp_path, model, randn(2, 4))


def last_node(document):
    return document["graph_module"]["graph"]["nodes"][-1]


def test_a_file_that_records_neither_node_names_nor_how_arguments_were_passed(scaled):
    def as_old_torch_wrote_it(document):
        for node in document["graph_module"]["graph"]["nodes"]:
            node.pop("name", None)
            for argument in node["inputs"]:
                del argument["kind"]

    model, path = scaled
    edit_json(path, as_old_torch_wrote_it)
    assert_behaves_like(model, frostfold.load(path), [(randn(2, 4),)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda inputs: inputs[-1].update(name="gamma"), "argument 'gamma' of aten.add.Tensor.*Upgrade torch"),
        (lambda inputs: inputs[-1].update(arg={"as_quaternion": 1}), "'as_quaternion'.*newer torch"),
        (lambda inputs: inputs[-1].update(arg={"as_int": "3"}), "damaged"),
        (lambda inputs: inputs.pop(0), "lacks 'self'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_never_dropped(scaled, change, cause):
    edit_json(scaled[1], lambda document: change(last_node(document)["inputs"]))
    with pytest.raises(frostfold.UnusableInput, match=cause):
        read(scaled[1])


def test_a_file_for_onednn_is_named_where_torch_has_none(scaled, monkeypatch):
    edit_text(scaled[1], "aten.add.Tensor", "mkldnn.absent_here.default")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with pytest.raises(frostfold.UnusableInput, match="--target cpu for oneDNN, which this build of torch lacks"):
        read(scaled[1])
