"""Checkpoints, the two halves, and frozen modules."""

import copy
import gc
import json
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.folding import evaluate
from tests.support import (
    Model,
    assert_behaves_like,
    assert_close,
    batch_norm,
    conv,
    cube,
    export,
    parameter,
    randn,
    save,
)


def language_model():
    words, head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
    head.weight = words.weight

    def body(m, ids):
        return m.head(m.norm(m.mix(m.words(ids) + torch.arange(4, device=ids.device))))

    return Model(body, words=words, mix=nn.Linear(4, 4), norm=batch_norm(dims=1), head=head)


def saved_once(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if name != "head.weight"}


IDS = torch.arange(5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_sharded_bf16_checkpoint_with_tied_weights(tmp_path, device, prefix):
    with torch.device(device):
        source = save(tmp_path, language_model(), IDS.to(device))
    new = language_model().bfloat16().float()
    weights = {prefix + name: t.bfloat16() if t.is_floating_point() else t for name, t in saved_once(new).items()}
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in weights.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    frostfold.optimize(source, tmp_path / "out.pt2", checkpoint=tmp_path)
    assert_behaves_like(new, torch.export.load(tmp_path / "out.pt2").module(), [(IDS,)])


def test_the_program_may_be_the_wrapped_side(tmp_path):
    new = language_model()
    save_file(saved_once(new), tmp_path / "new.safetensors")
    program = export(Model(lambda m, ids: m.model(ids), model=language_model()), IDS)
    assert_behaves_like(new, frostfold.optimize(program, checkpoint=tmp_path).program.module(), [(IDS,)])


def test_meta_weights_need_a_checkpoint():
    with torch.device("meta"):
        program = export(language_model(), IDS.to("meta"))
    with pytest.raises(frostfold.UnusableInput, match="--checkpoint"):
        frostfold.optimize(program)


def test_every_fault_of_a_checkpoint_is_listed_at_once(tmp_path):
    weights = saved_once(language_model())
    del weights["mix.bias"]
    weights |= {
        "extra": randn(1),
        "mix.weight": randn(4, 5),
        "norm.bias": randn(4).double() / 3,
        "head.weight": randn(9, 4),
    }
    save_file(weights, tmp_path / "new.safetensors")
    with pytest.raises(frostfold.UnusableInput) as raised:
        frostfold.optimize(export(language_model(), IDS), checkpoint=tmp_path / "new.safetensors")
    for fault in (
        "unknown: extra",
        "misshapen: mix.weight",
        "convert: norm.bias",
        "tied but different",
        "missing: mix.bias.",
    ):
        assert fault in str(raised.value)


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
