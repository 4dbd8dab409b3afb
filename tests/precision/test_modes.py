import pytest
import torch
from torch import nn
from torch.export import Dim

import frostfold
from tests.precision.models import ARM, AVX2, KINDS, WITH_VNNI, error, images, mlp, precisions, resnet, tokens
from tests.support import Model, export, needs_onednn, ops, randn, trained

#: The error that each may cost, and the share of an MLP's bytes that it leaves.
FORMATS = {
    "bf16": (0.01, 0.51),
    "fp16": (0.002, 0.51),
    "int16": (0.0005, 0.52),
    "int8-weights": (0.015, 0.28),
    "int8": (0.02, 0.3),
}


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_layer_changes_and_the_answers_stay_close(lowered, kind, precision):
    (build, make), (bound, share_of_bytes) = KINDS[kind], FORMATS[precision]
    model, x = build(), make()
    report, stock, loaded = lowered(model, make, precision)
    depthwise = {"second": "fp32"} if kind == "speech" and precision.startswith("int") else {}
    assert precisions(report) == dict.fromkeys(precisions(report), precision) | depthwise
    for module in (stock, loaded):
        assert 0 < error(module(x), model(x)) < bound
        assert module(x).is_contiguous()
    if kind == "mlp":
        assert report.after.weight_bytes < share_of_bytes * report.before.weight_bytes
    assert (report.verification.top1_agreement is not None) == (kind in ("resnet", "language"))


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@needs_onednn
def test_the_cpu_target_leaves_lowered_layers_alone(lowered, precision):
    model, x = resnet(), images()
    report, stock, _ = lowered(model, images, precision, target="cpu")
    assert (ops(report)["conv2d"], ops(report)["linear"]) == (3, 1)
    assert error(stock(x), model(x)) < 0.02


def test_casts_between_neighbours_cancel_and_sensitive_ops_stay_wide(lowered):
    assert ops(lowered(resnet(), images, "bf16")[0])["_to_copy"] == 4  # around the convs, and around the head
    graph = frostfold.optimize(export(mlp(), tokens()), precision="bf16").program.graph
    dtypes = {
        str(n.target).split(".")[1].rstrip("_"): n.meta["val"].dtype
        for n in graph.nodes
        if "aten" in str(n.target) and n.users
    }
    assert dtypes.items() >= {"layer_norm": torch.float32, "gelu": torch.bfloat16, "add": torch.float32}.items()


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("kind", ["mlp", "resnet"])
def test_inputs_unlike_any_in_calibration(lowered, kind, precision):
    build, make = KINDS[kind]
    model = build()
    loaded = lowered(model, make, precision, dynamic=[{0: Dim("batch", max=8)}])[2]
    for x in (make() * 1.7, make() * 1e3, make() * 1e-3, make() * 0, make()[:1], torch.cat([make(), make() * 1e4])):
        assert error(loaded(x)[0], model(x)[0]) < 0.05
    for poison in (torch.nan, torch.inf):
        x = make()
        x[0].view(-1)[5] = poison
        assert torch.equal(loaded(x).isfinite(), model(x).isfinite())


def test_what_cannot_be_lowered_stays_and_says_why(lowered):
    layers = {"up": nn.ConvTranspose2d(3, 4, 2), "kept": nn.Conv2d(4, 4, 1), "plain": nn.Conv2d(4, 4, 3)}
    model = Model(lambda m, x: m.plain(m.norm(m.kept(m.up(x).tanh()))), norm=trained(nn.GroupNorm(2, 4)), **layers)
    report = lowered(model, images, "int8", keep="kept")[0]
    assert precisions(report) == {"up": "fp32", "plain": "int8"}
    assert "not transposed" in report.refusals[0].detail


def test_a_weight_beyond_fp16_stays_in_fp32(lowered):
    model = mlp()
    model.down.weight[0, 0] = 1e6
    assert precisions(lowered(model, tokens, "fp16")[0]) == {"up": "fp16", "down": "fp32"}


def test_state_is_kept_across_calls(lowered):
    model = Model(lambda m, x: m.total.add_(m.linear(x)) * 1, linear=nn.Linear(64, 8), total=torch.zeros(2, 12, 8))
    loaded = lowered(model, tokens, "int8")[2]
    for x in (tokens(), tokens()):
        assert error(loaded(x), model(x)) < 0.03


def test_a_program_that_arrives_quantized_keeps_its_low_bit_weights():
    import torch.ao.quantization.fx._decomposed  # registers the ops that torchao's PT2E flow emits

    quantized, limits = torch.ops.quantized_decomposed, (-127, 127, torch.int8)

    def body(m, x):
        settings = (m.scales, m.zeros, 0, *limits)
        weight = quantized.dequantize_per_channel(quantized.quantize_per_channel(m.weight, *settings), *settings)
        return nn.functional.linear(x, weight)

    model = Model(body, weight=randn(64, 64), scales=torch.full((64,), 0.03), zeros=torch.zeros(64, dtype=torch.int64))
    result = frostfold.optimize(export(model, tokens()), target="cpu", precision="bf16")
    assert [weight.dtype for weight in result.program.state_dict.values()] == [torch.int8, torch.float32]
    assert result.report.after.weight_bytes < 0.3 * result.report.before.weight_bytes
    assert error(result.program.module()(x := tokens()), model(x)) < 1e-6


def test_the_report_says_if_no_layer_changed(lowered):
    report = lowered(Model(lambda m, x: m.up(x), up=nn.ConvTranspose2d(3, 4, 2)), images, "int16")[0]
    assert report.warnings == ["No layer could be converted to int16, so the precision is unchanged."]


@pytest.mark.parametrize(
    ("processor", "precision", "words"),
    [
        (WITH_VNNI, "int8", None),
        (AVX2, "int16", None),
        (AVX2, "int8", "int8 no faster than int16"),
        (AVX2, "bf16", "bf16 brings this program no speed on this processor"),
        (WITH_VNNI, "fp16", "fp16 brings this program no speed"),
        (ARM, "int16", "int16 brings this program no speed"),
        (ARM, "auto", "every layer stays in fp32"),
        (None, "int16", "Without llvmlite"),
        (None, "auto", "Without llvmlite"),
    ],
)
def test_the_report_says_if_a_precision_brings_no_speed(estimate_for, processor, precision, words):
    estimate_for(processor)
    inputs = [(randn(256, 64),) for _ in range(2)] if precision in ("int8", "auto") else None
    warnings = frostfold.preview(export(mlp(), randn(256, 64)), precision=precision, inputs=inputs).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])
