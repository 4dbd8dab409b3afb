"""When `load` uses the engine, and when it must not."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.extend import aten, register_backend
from frostfold.runtime.engine.calls import NativeRegion
from frostfold.runtime.engine.native.threads import launcher_for
from frostfold.runtime.openmp import torchs_openmp
from tests.runtime.models import perceptron
from tests.support import Model, assert_close, export, randn, save


@pytest.fixture(autouse=True)
def nothing_has_been_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path / "cache"))


def spoil_the_engine(monkeypatch, fault):
    run = NativeRegion._run
    monkeypatch.setattr(NativeRegion, "_run", lambda *arguments: [fault(result) for result in run(*arguments)])


FAULTS = {
    "slightly off": lambda y: y * 1.002,
    "one NaN": lambda y: y.put(torch.tensor(5), torch.tensor(torch.nan)),
    "only at another size": lambda y: y if len(y) == 4 else -y,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_engine_that_disagrees_is_reported_each_time_and_not_used(tmp_path, monkeypatch, launches, fault):
    model, x = perceptron(), randn(5, 16)
    path = save(tmp_path, model, randn(4, 16), dynamic=[{0: Dim.AUTO}])
    spoil_the_engine(monkeypatch, FAULTS[fault])
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="disagrees with torch") as warned:
            module = frostfold.load(path)
        assert warned[0].filename == __file__
        launches.clear()
        assert torch.equal(module(x), model(x))
        assert not launches


def test_an_example_at_the_largest_size_that_works_passes_the_check(load, launches):
    def body(m, x):
        return m.layer(x + m.positions(torch.arange(x.shape[0])))

    model, x = Model(body, layer=nn.Linear(4, 4), positions=nn.Embedding(8, 4)), randn(8, 4)
    assert_close(load(model, x, dynamic=[{0: Dim.AUTO}])(x[:5]), model(x[:5]))
    assert launches


def test_nans_that_rounding_decides_pass_the_check(load, launches):
    def distances(m, x):
        squares = (x * x).sum(1)
        return (squares[:, None] + squares - 2 * x @ x.T).sqrt()

    x = randn(64, 64)
    assert_close(load(Model(distances), x)(x).triu(1), distances(None, x).triu(1))
    assert launches


def test_a_file_is_checked_once_and_again_when_its_weights_are_others(tmp_path, launches):
    def is_checked(path):
        launches.clear()
        frostfold.load(path)
        return bool(launches)

    path = save(tmp_path, perceptron(), randn(4, 16))
    assert [is_checked(path), is_checked(path)] == [True, False]
    assert is_checked(save(tmp_path, perceptron(), randn(4, 16)))


def test_the_check_leaves_state_and_random_numbers_alone(tmp_path, launches):
    def body(m, x):
        return m.layer(x.mul_(2) + m.total.add_(1)) + torch.rand(4)

    model, x = Model(body, layer=nn.Linear(4, 4), total=torch.zeros(4)), randn(3, 4)
    path, results = save(tmp_path, model, x), []
    for make in (lambda: model, lambda: frostfold.load(path)):
        torch.manual_seed(1)
        results.append(make()(x.clone()))
    assert_close(results[1], results[0])
    assert len(launches) == 2


def test_torch_alone_runs_a_program_on_request(tmp_path, launches):
    model, x = perceptron(), randn(4, 16)
    assert torch.equal(frostfold.load(save(tmp_path, model, x), engine="torch")(x), model(x))
    assert not launches


@pytest.mark.parametrize("exact", [False, True])
def test_an_exact_file_never_uses_the_engine(tmp_path, launches, exact):
    model, x = perceptron(), randn(4, 16)
    frostfold.optimize(export(model, x), tmp_path / "out.pt2", exact=exact, verify=False)
    assert_close(frostfold.load(tmp_path / "out.pt2")(x), model(x), 0 if exact else None)
    assert bool(launches) != exact


def test_torch_runs_a_program_where_the_engine_cannot_start(load, launches, monkeypatch):
    monkeypatch.setitem(sys.modules, "frostfold.runtime.engine.provider", None)
    model, x = perceptron(), randn(4, 16)
    assert torch.equal(load(model, x)(x), model(x))
    assert not launches


def test_torch_runs_a_program_if_its_openmp_cannot_be_used(load, launches, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: object())
    for remembering in (torchs_openmp, launcher_for):
        remembering.cache_clear()
    model, x = perceptron(), randn(4, 16)
    assert torch.equal(load(model, x)(x), model(x))
    assert not launches


def test_a_registered_backend_keeps_its_groups_between_native_regions(tmp_path, launches):
    model, x, calls = perceptron(), randn(4, 16), []
    register_backend("counting", lambda group, _: lambda *operands: calls.append(operands) or group(*operands))
    program = frostfold.fuse(export(model, x), lambda node: node.target is aten.relu.default, "counting")
    torch.export.save(program, tmp_path / "fused.pt2")
    module = frostfold.load(tmp_path / "fused.pt2")
    del calls[:], launches[:]
    assert_close(module(x), model(x))
    assert (len(calls), len(launches)) == (1, 2)


def test_a_program_starts_without_dynamo_inductor_or_a_writable_cache(tmp_path):
    script = """
import sys, torch, frostfold
from frostfold.runtime.engine.calls import NativeRegion
module = frostfold.load(sys.argv[1])
NativeRegion.in_torch = None
assert frostfold.load(sys.argv[2])(torch.ones(7, 16)).shape == (7, 16)
assert module(torch.ones(4, 16)).shape == (4, 16)
assert any(isinstance(value, NativeRegion) for value in module._executable.values.values())
assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
"""
    path = save(tmp_path, perceptron(), randn(4, 16))
    dynamic = save(tmp_path, perceptron(), randn(4, 16), name="dynamic", dynamic=[{0: torch.export.Dim("rows")}])
    environment = os.environ | {"FROSTFOLD_CACHE": str(path / "below a file")}
    subprocess.run([sys.executable, "-c", script, path, dynamic], check=True, env=environment)
