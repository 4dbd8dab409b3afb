import importlib.metadata
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import frostfold
from frostfold.extend import aten
from frostfold.graph.nodes import operand, results, subgraph
from frostfold.rewriting.passes.grouping import accepting
from frostfold.runtime import groups as backends
from frostfold.runtime.groups import kind_of_group
from tests.random_programs import random_program
from tests.support import Model, assert_behaves_like, export, like, optimized, randn

ELEMENTWISE = accepting(["add", "aten.mul", "aten::tanh", "sub", "relu", "rsqrt", "sort"])


def groups(tmp_path, model, *inputs, is_fusable=ELEMENTWISE, dynamic=None, calls=None, **options):
    """The ops in each group, and how many results it has, once the saved program has behaved like the model."""
    program = frostfold.fuse(export(model, *inputs, dynamic=dynamic), is_fusable, "mine", **options)
    torch.export.save(program, tmp_path / "fused.pt2")
    loaded = torch.export.load(tmp_path / "fused.pt2")
    for module in (loaded.module(), frostfold.load(tmp_path / "fused.pt2")):
        assert_behaves_like(model, module, calls or [inputs, like(inputs)], 2e-4)
    bodies = [subgraph(operand(node)).graph for node in loaded.graph.nodes if kind_of_group(node) == "mine"]
    names = (
        [node.target.__name__.split(".")[0] for node in body.nodes if node.op == "call_function"] for body in bodies
    )
    return [(" ".join(ops), len(results(body))) for ops, body in zip(names, bodies, strict=True)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda m, x: ((y := x * 2) + y.tanh()).relu_(), [("mul tanh add relu", 1)]),
        (lambda m, x: ((y := x * 2).sin(), y + 1), [("mul add", 2)]),
        (lambda m, x: (y := x * 2).sin() + y, [("mul", 1), ("add", 1)]),
        (lambda m, x: x.tanh() * x.sin().relu(), [("tanh relu mul", 1)]),
        (lambda m, x: (x.tanh(), x * 2), [("tanh", 1), ("mul", 1)]),
        (lambda m, x: (y := x * 2).sort()[0] + y, [("mul sort getitem getitem add", 1)]),
    ],
)
def test_groups_are_maximal_and_free_of_cycles(tmp_path, body, expected):
    assert groups(tmp_path, Model(body), randn(5)) == expected


def test_random_ops_keep_their_order(tmp_path):
    def body(m, x):
        early = x * 2
        return torch.rand_like(early), early + torch.rand(5)

    assert groups(tmp_path, Model(body), randn(5)) == [("mul", 1), ("add", 1)]


def test_a_write_stays_outside_and_in_order(tmp_path):
    def body(m, x):
        before = (m.state * 2).tanh()
        m.state.add_(x)
        return before + m.state.sin()

    assert groups(tmp_path, Model(body, state=randn(5)), randn(5)) == [("tanh add", 1)]


def test_dynamic_sizes_pass_into_a_group(tmp_path):
    model = Model(lambda m, x: (x * x.shape[0]).tanh())
    assert groups(tmp_path, model, randn(5), dynamic=[{0: Dim("n")}], calls=[(randn(9),)]) == [("mul tanh", 1)]


@pytest.mark.parametrize("dynamic", [None, [{0: Dim("n")}]])
def test_an_op_is_decomposed_only_to_join_a_group(tmp_path, dynamic):
    model = Model(lambda m, x: F.layer_norm(F.layer_norm(x, (5,), m.w, m.w).sin(), (5,), m.w, m.w).relu(), w=randn(5))
    found = groups(tmp_path, model, randn(3, 5), dynamic=dynamic, decompose=[aten.layer_norm])
    assert found == [("add rsqrt sub mul mul add relu", 1)]
    assert frostfold.inspect(tmp_path / "fused.pt2").ops_by_kind["layer_norm"] == 1


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_with_random_groups(tmp_path, seed):
    model, example = random_program(seed)
    for ops, outputs in groups(tmp_path, model, example, is_fusable=lambda node: sum(node.name.encode()) % 4 > 0):
        assert ops and outputs


def test_fuse_as_an_option_of_optimize():
    report = optimized(Model(lambda m, x: (x * m.w.exp() + 1).sin(), w=randn(3)), randn(3), fuse="mine=mul, add")
    assert report.after.ops_by_kind["hints_wrapper"] == 1
    with pytest.raises(frostfold.UnusableInput, match="Did you mean 'tanh'"):
        frostfold.optimize(export(Model(lambda m, x: x + 1), randn(3)), fuse="mine=tanhh")


def negating_backend(group, examples):
    return lambda *inputs: [-value for value in group(*inputs)]


def test_a_backend_is_found_by_entry_point(tmp_path, monkeypatch):
    entry = importlib.metadata.EntryPoint("negate", f"{__name__}:negating_backend", backends.ENTRY_POINTS)
    monkeypatch.setattr(backends, "entry_points", importlib.metadata.EntryPoints([entry]).select)
    monkeypatch.setattr(backends, "_registered", {})
    frostfold.optimize(
        export(Model(lambda m, x: x + 1), randn(3)), tmp_path / "out.pt2", fuse="negate=add", verify=False
    )
    assert frostfold.load(tmp_path / "out.pt2")(torch.ones(3)).tolist() == [-2] * 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_the_inductor_backend_compiles_a_group(tmp_path):
    model = Model(lambda m, x: (x * m.w + 1).tanh().sum(), w=randn(3))
    frostfold.optimize(export(model, randn(3)), tmp_path / "out.pt2", fuse="inductor=mul,add,tanh")
    module = frostfold.load(tmp_path / "out.pt2")
    assert_behaves_like(model, module, [(randn(3),)])
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        module(randn(3))
    assert "aten::tanh" not in [event.name for event in profile.function_events]
