"""The constant half and the main half work with any checkpoint."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import (
    Model,
    assert_behaves_like,
    batch_norm,
    conv,
    cube,
    export,
    parameter,
    randn,
    save,
)


def joined(halves, model):
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    values = halves[0].module()(*(weights[entry["name"]] for entry in halves[2]["weights"]))
    main = halves[1].module()
    return lambda *inputs: main(*values, *inputs)


def written_halves(folder, program, **options):
    frostfold.split(program, folder / "halves", **options)
    programs = [torch.export.load(folder / "halves" / f"{half}.pt2") for half in ("constant", "main")]
    return *programs, json.loads((folder / "halves" / "manifest.json").read_text())


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_halves_rest_on_no_weights_value(tmp_path, decomposed):
    """In float64: the attention scores reach 600, where one rounding in float32 is more than its whole tolerance."""

    def body(m, x):
        y = m.norm(m.conv(x)) * m.calls.add_(1) + m.table.exp()
        y = F.scaled_dot_product_attention(y * m.a, y * m.b, y * y.sigmoid() * m.one, m.mask)
        return torch.cond(m.flag, torch.sin, torch.cos, (y.flatten(1),))

    def build(**values):
        model = Model(body, conv=conv(), norm=batch_norm(), calls=torch.zeros(()), **values)
        model.register_buffer("table", torch.arange(4.0), persistent=False)
        return model.double()

    plain = {"a": torch.ones(4), "b": torch.ones(4), "one": torch.ones(()), "mask": torch.zeros(4, 4)}
    program = export(
        build(flag=torch.tensor(True), **plain), cube().double(), dynamic=[{0: Dim("n", max=9)}], decomposed=decomposed
    )
    other = build(flag=torch.tensor(False), **{name: torch.randn_like(value) for name, value in plain.items()})
    halves = written_halves(tmp_path, program)
    assert "batch_norm" not in str(halves[1].graph)
    run = joined(halves, other)
    assert_behaves_like(other, run, [(cube().double(),), (randn(5, 4, 4, 4).double(),)])
    with pytest.raises(AssertionError, match="Guard"):
        run(randn(10, 4, 4, 4).double())


def test_the_constant_half_refuses_weights_that_fold_to_infinity(tmp_path):
    model = Model(lambda m, x: m.conv(x) / m.k, conv=conv(), k=torch.ones(4, 1, 1))
    halves = written_halves(tmp_path, export(model, cube()))
    model.k[0] = 0
    with pytest.raises(RuntimeError, match="not finite"):
        joined(halves, model)


@pytest.mark.parametrize(
    ("options", "count"), [({}, 4), ({"fold_constructors": False}, 3), ({"keep": lambda node: True}, 0)]
)
def test_what_goes_into_the_constant_half(options, count):
    model = Model(lambda m, x: x @ (m.w.T.relu() + m.b) + m.b + torch.arange(4), w=parameter(4, 4), b=parameter(4))
    halves = frostfold.split(export(model, randn(4, 4)), exact=True, **options)
    assert sum(node.op == "call_function" for node in halves.constant.graph.nodes) == count
    assert_behaves_like(model, joined((halves.constant, halves.main, halves.manifest), model), [(randn(4, 4),)])


def test_no_input_is_overwritten(tmp_path):
    source, output = save(tmp_path, nn.Linear(4, 4), randn(2, 4), name="main"), tmp_path / "out.pt2"
    frostfold.optimize(source, output)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"weight": "out.safetensors", "bias": "out.safetensors"}}))
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text('{"name": "app"}')
    for attempt, cause in (
        (lambda: frostfold.split(source, tmp_path), "is the input"),
        (lambda: frostfold.split(source, tmp_path / "app"), "did not write it"),
        (lambda: frostfold.optimize(source, output, checkpoint=index), "is the input"),
        (lambda: frostfold.optimize(source, checkpoint=index, report=index), "index of a checkpoint"),
    ):
        with pytest.raises(frostfold.UnusableInput, match=cause):
            attempt()
    assert frostfold.split(source, tmp_path / "own").manifest == frostfold.split(source, tmp_path / "own").manifest
