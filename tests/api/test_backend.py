import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

from frostfold.api.freeze import FrozenModule
from tests.support import Model, assert_close, batch_norm, conv, cube, randn

pytestmark = pytest.mark.filterwarnings("error:frostfold leaves")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def registered():
    """As installing the package does."""
    if "frostfold" not in torch.compiler.list_backends():
        group = "torch_dynamo_backends"
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
        torch._dynamo.register_backend(EntryPoint("frostfold", declared["frostfold"], group).load(), "frostfold")


@pytest.fixture
def ran(monkeypatch):
    """The frozen module of each call that one has answered."""
    torch.compiler.reset()
    calls, forward = [], FrozenModule.forward

    def counted(self, *args):
        result = forward(self, *args)
        calls.append(self)
        return result

    monkeypatch.setattr(FrozenModule, "forward", counted)
    with torch.no_grad():
        yield calls


def compiled(model, **options):
    return torch.compile(model, backend="frostfold", **options)


def test_it_folds_and_follows_the_weights(ran):
    model = nn.Sequential(conv(), batch_norm(), nn.ReLU())
    fast, x = compiled(model.eval()), cube()
    for change in (
        lambda: None,
        lambda: model[1].running_var.mul_(2),
        lambda: setattr(model[0].weight, "data", randn(4, 4, 3, 3)),
        lambda: model[0].weight[1, 1, 1].add_(5),
    ):
        change()
        assert_close(fast(x), model(x))
    assert (len(ran), len(set(ran))) == (4, 1)
    assert "batch_norm" not in ran[0].report.after.ops_by_kind

    earlier = weakref.ref(ran[0])
    ran.clear()
    model[0].weight = nn.Parameter(randn(4, 4, 3, 3))
    assert_close(fast(x), model(x))
    gc.collect()
    assert (len(ran), earlier()) == (1, None)


def test_graph_breaks_and_modules_that_share_a_graph(ran):
    def body(m, x):
        x = m.first(x)
        return m.second(x) if x.sum() > 0 else -m.second(x)

    models = [Model(body, first=nn.Linear(4, 4), second=nn.Linear(4, 4)) for _ in range(2)]
    x = randn(2, 4)
    for model in models * 2:
        assert_close(compiled(model)(x), model(x))
    assert (len(ran), len(set(ran))) == (8, 4)


def test_dynamic_sizes_ints_and_floats(ran):
    model = Model(
        lambda m, x, keep, slope: nn.functional.leaky_relu(m.norm(x), slope).reshape(x.shape[0], -1, 2)[:keep],
        norm=nn.LayerNorm(4),
    )
    fast = compiled(model, dynamic=True)
    for rows, keep, slope in ((5, 3, 0.5), (7, 2, 0.5), (9, 4, 0.25)):
        x = randn(rows, 4)
        assert_close(fast(x, keep, slope), model(x, keep, slope))
    assert len(ran) == 3
    assert ran[0] is ran[1]


def test_state_stays_the_models_own(ran):
    def body(m, x):
        m.total = m.total + x
        return m.norm(x) + m.total + m.calls.add_(1)

    model = Model(body, norm=batch_norm(dims=1), total=torch.zeros(3, 4), calls=torch.zeros(())).train()
    reference, fast = copy.deepcopy(model), compiled(model)
    for _ in range(4):
        x = randn(3, 4)
        assert_close(fast(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert (len(ran), len(set(ran[1:]))) == (4, 1)


def test_training_is_left_to_torch_and_its_steps_are_followed(ran):
    model, x = nn.Linear(64, 64), randn(2, 64)
    fast, optimizer = compiled(model), torch.optim.SGD(model.parameters(), 1.0, fused=True)
    for step in range(2):
        assert_close(fast(x), model(x))
        with torch.enable_grad():
            fast(x)[:, 5].sum().backward()
        optimizer.step()
        assert len(ran) == step + 1


def test_a_graph_that_cannot_be_frozen_runs_in_torch_with_a_warning(ran):
    with pytest.warns(RuntimeWarning, match="leaves a graph to torch"):
        assert compiled(nn.Linear(4, 4, device="meta"))(randn(2, 4, device="meta")).shape == (2, 4)
    with pytest.raises(Exception, match="no option 'exactly'"):
        compiled(nn.Linear(4, 3), options={"exactly": True})(randn(2, 4))


def test_the_example_in_the_docs_runs(ran):
    exec((ROOT / "docs/torch-compile.md").read_text().split("```")[1].removeprefix("python"), {})
    assert ran
