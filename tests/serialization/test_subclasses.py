"""With `trust_pickle`, tensor subclasses become plain tensors, and custom objects pass through."""

import pytest
import torch
from torch import nn
from torch._library.opaque_object import register_opaque_type
from torch._opaque_base import OpaqueBase
from torch.export import Dim
from torch.utils._pytree import tree_map_only
from torchao import quantization

import frostfold
from frostfold.serialization import subclasses
from tests.files.tampering import DECODING, run
from tests.support import Model, assert_behaves_like, batch_norm, export, optimized, randn, save

CONFIGS = [
    quantization.Int8WeightOnlyConfig,
    quantization.Int8DynamicActivationInt8WeightConfig,
    quantization.IntxWeightOnlyConfig,
    quantization.Float8WeightOnlyConfig,
]


def quantized(config):
    model = nn.Sequential(nn.Linear(64, 64), batch_norm(64, 1), nn.ReLU(), nn.Dropout(), nn.Linear(64, 32))
    quantization.quantize_(model, config())
    return Model(lambda m, x: m.layers(x), layers=model)


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("config", CONFIGS)
def test_torchao_weights_stay_small_and_need_no_pickle_afterwards(config, target):
    report = optimized(quantized(config), randn(4, 64), trust_pickle=True, target=target)
    assert report.after.weight_bytes < 1.5 * 64 * (64 + 32)
    assert "dropout" not in report.after.ops_by_kind


def test_every_command_takes_the_flag(tmp_path):
    source = save(tmp_path, quantized(CONFIGS[0]), randn(4, 64))
    assert [run(f"{line} --trust-pickle", source).exit_code for line in DECODING] == [0, 0, 0, 0, 1, 0, 0]
    assert run("inspect MODEL", source).exit_code == run("diff MODEL MODEL", source).exit_code == 0


def test_a_program_in_memory_needs_no_trust():
    model, x = quantized(CONFIGS[0]), randn(4, 64)
    assert_behaves_like(model, frostfold.optimize(export(model, x)).program.module(), [(x,)])
    with pytest.raises(frostfold.UnusableInput, match="plain tensors only"):
        frostfold.freeze(model, (x,))


class Scaled(torch.Tensor):
    """Export does not look into a subclass that works at dispatch, so the graph's ops are given it whole."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scale):
        return cls._make_wrapper_subclass(cls, values.shape, strides=values.stride(), dtype=scale.dtype)

    def __init__(self, values, scale):
        self.values_, self.scale = values, scale

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["values_", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, sizes, strides):
        return Scaled(parts["values_"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if op in (aten.t.default, aten.detach.default, aten.clone.default):
            return Scaled(op(args[0].values_), args[0].scale)
        if op is aten.split.Tensor:
            return [Scaled(piece, args[0].scale) for piece in op(args[0].values_, *args[1:])]
        return op(*tree_map_only(Scaled, lambda value: value.values_ * value.scale, args), **kwargs or {})


def without_grad(m, x):
    with torch.no_grad():
        return nn.functional.linear(x, m.weight)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: nn.functional.linear(x, m.weight),
        lambda m, x: x @ m.weight.t() @ m.weight.split(2)[1].t(),
        without_grad,
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_ops_that_get_a_subclass_whole_are_followed_into_it(body, is_nested):
    model = Model(body, weight=Scaled(scaled(), torch.tensor(3.0)) if is_nested else scaled())
    calls = [(randn(3, 4),), (randn(7, 4),)]
    optimized(model, *calls[0], dynamic=[{0: Dim("n")}], calls=calls, trust_pickle=True)


class Tagged(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_without_parts_is_a_plain_tensor_unless_it_changes_what_ops_do():
    model, x = Model(lambda m, x: x * m.w.exp(), w=randn(3)), randn(3)
    program = export(model, x)
    program.state_dict["w"] = model.w.as_subclass(Tagged)
    assert_behaves_like(model, frostfold.optimize(program).program.module(), [(x,)])
    program.state_dict["w"] = model.w.as_subclass(Intercepting)
    with pytest.raises(frostfold.UnusableInput, match="not made of dense tensors"):
        frostfold.optimize(program)


def scaled():
    return Scaled(torch.randint(-9, 9, (4, 4), dtype=torch.int8), torch.tensor(0.5))


def test_a_subclass_that_an_op_gets_whole_under_autocast_is_refused():
    def forward(m, x):
        with torch.autocast("cpu"):
            return x @ m.weight

    with pytest.raises(frostfold.UnusableInput, match="autocast"):
        frostfold.optimize(export(Model(forward, weight=scaled()), randn(3, 4)), verify=False)


def test_verification_runs_the_subclass_itself(monkeypatch):
    def traced(program, node, wrappers, follow=subclasses._traced):
        result = follow(program, node, wrappers)
        with result.graph.inserting_after(result):
            wrong = result.graph.call_function(torch.ops.aten.neg.default, (result,))
        wrong.meta = dict(result.meta)
        return wrong

    monkeypatch.setattr(subclasses, "_traced", traced)
    with pytest.raises(frostfold.VerificationFailed):
        frostfold.optimize(export(Model(lambda m, x: x @ m.weight, weight=scaled()), randn(3, 4)))


def test_keep_knows_a_subclass_by_its_own_name():
    program = export(quantized(CONFIGS[0]), randn(4, 64))
    assert "layers.0.weight.zero_point" in frostfold.optimize(program, keep="layers.0.weight").program.state_dict


class Delay(OpaqueBase):
    def __init__(self):
        self.kept = torch.zeros(3)


register_opaque_type(Delay, typ="reference")


@torch.library.custom_op("frostfold_tests::exchange", mutates_args=())
def exchange(delay: Delay, x: torch.Tensor) -> torch.Tensor:
    earlier, delay.kept = delay.kept, x
    return earlier.clone()


exchange.register_fake(lambda delay, x: torch.empty_like(x))


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.delay, self.weight = Delay(), nn.Parameter(randn(3))

    def forward(self, x):
        kept = x * self.weight.exp()
        return exchange(self.delay, kept) + kept.tanh()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot save an opaque object")
@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_a_custom_object_keeps_its_state_and_the_tensors_that_it_was_given(tmp_path, target):
    model, output = Delayed(), tmp_path / "out.pt2"
    result = frostfold.optimize(save(tmp_path, model, randn(3)), output, trust_pickle=True, target=target)
    assert len(result.report.folded) == 1
    stock = torch.export.load(output).module()
    for module in (frostfold.load(output, trust_pickle=True), stock, result.program.module()):
        assert_behaves_like(model, module, [(randn(3),) for _ in range(3)])
