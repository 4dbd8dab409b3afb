"""A frozen module follows its source, and takes new weights."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import frostfold
from frostfold.folding import evaluate
from frostfold.runtime.executable import Executable
from tests.support import (
    Model,
    assert_behaves_like,
    assert_close,
    batch_norm,
    conv,
    cube,
    parameter,
    randn,
    save,
)


def two_blocks():
    def body(m, x):
        return m.second_norm(m.second(m.first_norm(m.first(x)).relu())).flatten(1) @ m.head.T

    return Model(
        body, first=conv(), first_norm=batch_norm(), second=conv(), second_norm=batch_norm(), head=parameter(3, 64)
    )


@pytest.fixture(params=["portable", "cpu"])
def freeze(request, onednn_wins):
    return lambda model, **options: frostfold.freeze(model, (cube(),), target=request.param, **options)


def agree(frozen, model):
    x = cube()
    assert_close(frozen(x), model(x).detach())


def test_refold_takes_new_weights_and_leaves_the_module(freeze):
    model, other = two_blocks(), two_blocks()
    before, frozen = copy.deepcopy(model), freeze(model)
    frozen.refold(other.state_dict())
    reference = copy.deepcopy(other)
    other.head.data.zero_()
    agree(frozen, reference)
    torch.testing.assert_close(model.state_dict(), before.state_dict())


def test_refold_reruns_only_what_changed(freeze, monkeypatch):
    model = two_blocks()
    frozen, computed, compute = freeze(model), [], evaluate.Evaluator._compute
    monkeypatch.setattr(
        evaluate.Evaluator, "_compute", lambda self, node, live: computed.append(node.name) or compute(self, node, live)
    )
    frozen.refold(model.state_dict() | {"second_norm.bias": randn(4)})
    assert "p_second_norm_bias" in computed
    assert not [name for name in computed if "first" in name or name == "p_second_weight"]


def test_refold_sees_a_write_that_version_counters_miss(freeze):
    model = two_blocks()
    frozen = freeze(model)
    model.first.weight.data.mul_(2)
    frozen.refold(model.state_dict())
    agree(frozen, model)


def test_a_failed_refold_changes_nothing(freeze):
    model = two_blocks()
    frozen = freeze(model)
    with pytest.raises(frostfold.UnusableInput, match="misshapen"):
        frozen.refold(two_blocks().state_dict() | {"head": randn(2)})
    with pytest.raises(frostfold.UnusableInput, match="takes a state dict, not a Model"):
        frozen.refold(two_blocks())
    agree(frozen, model)


def test_changes_in_place_are_noticed(freeze):
    model = two_blocks()
    frozen, optimizer = freeze(model), torch.optim.SGD(model.parameters(), lr=0.01)
    model(cube()).sum().backward()
    optimizer.step()
    agree(frozen, model)
    model.load_state_dict(two_blocks().state_dict())
    agree(frozen, model)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["first_norm.weight", "first.weight"])
def test_weights_that_a_rewrite_does_not_hold_for(freeze, name, value):
    model = Model(lambda m, x: m.first_norm(m.first(x)).relu().clamp(max=1), first=conv(), first_norm=batch_norm())
    frozen = freeze(model)
    with torch.no_grad():
        model.get_parameter(name).view(-1)[0] = value
    x = cube().abs()[..., :4, :4]
    assert_close(frozen(x)[..., 1:, 1:], model(x).detach()[..., 1:, 1:])


def test_a_frozen_module_has_state_of_its_own():
    model = Model(lambda m, x: x * m.count.add_(1) * m.w.exp(), count=torch.zeros(()), w=parameter(3))
    frozen = frostfold.freeze(model, (randn(3),))
    assert_behaves_like(model, frozen, [(randn(3),)] * 3)
    assert model.count == 0
    frozen.refold({"count": torch.zeros(())})
    assert_behaves_like(model, frozen, [(randn(3),)] * 2)


def test_discarded_parameters_are_freed(freeze):
    model, other = two_blocks(), two_blocks()
    reference, storage = copy.deepcopy(model), weakref.ref(model.first.weight.untyped_storage())
    frozen = freeze(model, discard_parameters=True)
    gc.collect()
    assert storage() is None
    agree(frozen, reference)
    for use in (lambda: model(cube()), model.state_dict):
        with pytest.raises(RuntimeError, match="discard_parameters"):
            use()
    with pytest.raises(frostfold.UnusableInput, match=r"also needs .*first\.weight"):
        frozen.refold({"first_norm.weight": randn(4)})
    frozen.refold(other.state_dict())
    agree(frozen, other)


def test_under_autocast_weights_are_cast_once():
    model, x = Model(lambda m, x: m.b(m.a(x).relu()).softmax(-1), a=nn.Linear(4, 8), b=nn.Linear(8, 4)), randn(3, 4)
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.no_grad():
        frozen, expected = frostfold.freeze(model, (x,)), model(x)
        assert_close(frozen(x), expected, 0)
    assert_close(frozen(x), expected, 0)
    assert [value.dtype for value in frozen.report.folded] == ["bfloat16"] * 4


@torch.library.custom_op("frostfold_tests::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


product.register_fake(lambda x, w: x @ w)


@pytest.mark.parametrize("body", [lambda m, x: (x @ m.w, m.w), lambda m, x: (product(x, m.w),)])
def test_a_weight_that_is_returned_or_given_to_a_custom_op_is_followed(body):
    model, x = Model(body, w=parameter(4, 4)), randn(2, 4)
    frozen = frostfold.freeze(model, (x,))
    model.load_state_dict({"w": randn(4, 4)})
    assert_close(frozen(x)[0], x @ model.w.detach())


def test_a_fused_optimizer_step_is_noticed(freeze):
    model = two_blocks()
    frozen = freeze(model)
    model(cube()).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    agree(frozen, model)


def test_only_a_whole_state_dict_may_have_a_prefix():
    def build():
        return Model(
            lambda m, x: m.fc(m.encoder.fc(x).relu()), fc=nn.Linear(4, 4), encoder=Model(None, fc=nn.Linear(4, 4))
        )

    frozen, other = frostfold.freeze(build(), (randn(2, 4),)), build()
    with pytest.raises(frostfold.UnusableInput, match="unknown: encodr"):
        frozen.refold({"encodr.fc.weight": randn(4, 4)})
    frozen.refold(other.state_dict(prefix="module."))
    assert_behaves_like(other, frozen, [(randn(2, 4),)])


def test_a_view_outside_the_state_dict_never_goes_stale():
    def build():
        model = Model(lambda m, x: x @ m.turned + x @ m.w, w=parameter(4, 4))
        model.register_buffer("turned", model.w.detach().t(), persistent=False)
        return model

    other, x = build(), randn(2, 4)
    with pytest.raises(frostfold.UnusableInput, match="'turned' shares memory with 'w'"):
        frostfold.split(torch.export.export(build(), (x,)))
    frozen = frostfold.freeze(build(), (x,))
    with pytest.raises(frostfold.UnusableInput, match="share memory with a given one: turned"):
        frozen.refold(other.state_dict())
    frozen.refold(other.state_dict() | {"turned": other.turned})
    assert_close(frozen(x), other(x).detach())


@pytest.mark.parametrize("name", ["a", "b"])
def test_ties_outlive_discarded_parameters(name):
    w, x = parameter(4, 4), randn(2, 4)
    frozen = frostfold.freeze(Model(lambda m, x: (x @ m.a).relu() @ m.b, a=w, b=w), (x,), discard_parameters=True)
    frozen.refold({name: torch.eye(4)})
    assert_close(frozen(x), x.relu())


def test_state_that_was_frozen_in_inference_mode_can_be_set():
    model, x = Model(lambda m, x: x + m.count.add_(1), count=torch.zeros(4)), torch.zeros(4)
    with torch.inference_mode():
        frozen = frostfold.freeze(model, (x,))
    frozen.refold({"count": torch.ones(4)})
    assert frozen(x).tolist() == [2] * 4


def test_what_a_module_cannot_do_is_refused(tmp_path):
    model, x = nn.Linear(4, 4), randn(2, 4)
    frozen, loaded = frostfold.freeze(model, (x,)), frostfold.load(save(tmp_path, model, x))
    for module in (frozen, loaded):
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(module)
    with pytest.raises(RuntimeError, match="no state dict"):
        nn.Sequential(frozen).state_dict()
    with pytest.raises(RuntimeError, match="cannot assign"):
        loaded.load_state_dict(model.state_dict(), assign=True)


def normed():
    return nn.Sequential(nn.Linear(4, 4), batch_norm(dims=1), nn.ReLU(), nn.Linear(4, 4, bias=False)).eval()


def update_statistics(model):
    model.train()(randn(16, 4) * 3 + 2)
    model.eval()


def average_through_data(model):
    for weight in model.parameters():
        weight.data.mul_(0.9).add_(0.1)


NEW_VALUES = {
    "assign": lambda model: model.load_state_dict(normed().state_dict(), assign=True),
    "new parameter": lambda model: setattr(model[0], "weight", parameter(4, 4)),
    "new buffer": lambda model: setattr(model[1], "running_mean", randn(4)),
    "new data": lambda model: setattr(model[3].weight, "data", randn(4, 4)),
    "to and back": lambda model: model.bfloat16().float(),
    "statistics": update_statistics,
    "through data": average_through_data,
    "through numpy": lambda model: model[1].bias.detach().numpy().fill(3),
}
NEW_GRAPHS = {
    "submodule": lambda model: model.__setitem__(0, nn.Linear(4, 4)),
    "other activation": lambda model: model.__setitem__(2, nn.Tanh()),
    "appended": lambda model: model.append(nn.Linear(4, 2)),
    "removed": lambda model: model.pop(2),
    "bias added": lambda model: setattr(model[3], "bias", parameter(4)),
    "bias removed": lambda model: setattr(model[0], "bias", None),
    "other shape": lambda model: setattr(model[3], "weight", parameter(7, 4)),
    "transposed in place": lambda model: setattr(model[3].weight, "data", model[3].weight.data.t()),
    "tied": lambda model: setattr(model[3], "weight", model[0].weight),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}


@pytest.mark.parametrize("change", NEW_VALUES | NEW_GRAPHS)
@torch.no_grad()
def test_each_change_of_the_module_is_followed(change):
    model, x, steps = normed(), randn(3, 4), []
    frozen = frostfold.freeze(model, (x,), progress=steps.append, verify=False)
    frozen.refold(model.state_dict())
    (NEW_VALUES | NEW_GRAPHS)[change](model)
    assert frozen.is_stale()
    assert_close(frozen(x), model(x))
    assert not frozen.is_stale()
    assert steps.count("Exporting") == (2 if change in NEW_GRAPHS else 1)
    model[0].state_dict().popitem()[1].add_(1)
    assert_close(frozen(x), model(x))


@torch.no_grad()
def test_once_any_change_is_seen_all_are():
    model, x = nn.Sequential(nn.Linear(64, 64), batch_norm(64, 1)).eval(), randn(2, 64)
    frozen = frostfold.freeze(model, (x,))
    model[0].weight.data[9, 9] += 5
    model[1].bias.add_(1)
    assert_close(frozen(x), model(x))


@torch.no_grad()
def test_statistics_are_followed_where_no_batch_is_counted():
    model, x = nn.InstanceNorm1d(200, track_running_stats=True).eval(), randn(2, 200, 5)
    frozen = frostfold.freeze(model, (x,))
    model.running_mean.data[50] = 3
    assert_close(frozen(x), model(x))


@torch.no_grad()
def test_a_tie_that_is_broken_is_followed():
    model, x = normed(), randn(3, 4)
    model[3].weight = model[0].weight
    frozen = frostfold.freeze(model, (x,))
    model.load_state_dict(normed().state_dict(), assign=True)
    assert_close(frozen(x), model(x))


@torch.no_grad()
def test_a_table_that_the_model_clips_in_place_is_followed():
    model, ids = nn.Embedding(5, 4, max_norm=1.0), torch.arange(3)
    frozen = frostfold.freeze(model, (ids,))
    model.load_state_dict({"weight": randn(5, 4) * 3})
    assert_close(frozen(ids), model(ids))


@torch.no_grad()
def test_a_tensor_attribute_is_followed():
    model, x = Model(lambda m, x: x * m.gain.exp()), randn(4)
    model.gain = randn(4)
    frozen = frostfold.freeze(model, (x,))
    model.gain = randn(4)
    assert_close(frozen(x), model(x))


@torch.no_grad()
def test_a_module_that_is_converted_is_followed_in_its_new_dtype():
    model, x = normed(), randn(3, 4)
    frozen = frostfold.freeze(model, (x,))
    model.double()
    with pytest.raises(frostfold.FrostfoldError, match="dtype"):
        frozen(x)
    assert_close(frozen(x.double()), model(x.double()))


def test_weights_that_were_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        model, x = normed(), randn(3, 4)
        frozen = frostfold.freeze(model, (x,))
        model.load_state_dict(normed().state_dict())
        assert_close(frozen(x), model(x))


@torch.no_grad()
def test_a_new_export_keeps_the_mode_the_state_and_what_refold_set():
    model = Model(lambda m, x: m.layers(x) + m.count.add_(1), layers=normed(), count=torch.zeros(()))
    x, bias = randn(3, 4), randn(4)
    frozen = frostfold.freeze(model, (x,))
    frozen(x)
    frozen.refold({"layers.1.bias": bias})
    model.train().layers[2] = nn.Tanh()
    result = frozen(x)
    assert all(part.training for part in model.modules())
    model.layers[1].bias.copy_(bias)
    assert_close(result, model.layers.eval()(x) + 2)


@pytest.mark.parametrize("empty", [lambda m: m.to("meta"), lambda m: m[0].weight.untyped_storage().resize_(0)])
def test_a_module_that_cannot_be_followed_is_refused_until_it_can(empty):
    model, x = normed(), randn(3, 4)
    frozen, weights = frostfold.freeze(model, (x,)), copy.deepcopy(model.state_dict())
    empty(model)
    for _ in range(2):
        with pytest.raises(frostfold.UnusableInput, match="holds no data"):
            frozen(x)
    model.load_state_dict(weights, assign=True)
    assert_close(frozen(x), model(x).detach())


@pytest.mark.parametrize("option", [{"checkpoint": "new.pt"}, {"weights": "external"}, {"precision": "bf16"}])
def test_an_option_that_freeze_cannot_honour_is_refused(option):
    with pytest.raises(frostfold.UnusableInput, match=next(iter(option))):
        frostfold.freeze(normed(), (randn(3, 4),), **option)


def test_the_engine_is_told_of_a_weight_that_it_shares(monkeypatch):
    model, x, told = nn.Linear(4, 4), randn(3, 4), []
    frozen = frostfold.freeze(model, (x,))
    monkeypatch.setattr(Executable, "set_weights", lambda self, weights: told.extend(weights.values()))
    model.weight.detach().mul_(2)
    frozen(x)
    assert [tensor.data_ptr() for tensor in told] == [model.weight.data_ptr()]
