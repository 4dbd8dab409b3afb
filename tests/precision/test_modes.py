import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.graph.nodes import arguments
from frostfold.runtime.onednn import low_precision
from frostfold.runtime.onednn.marked_layers import OneDnn
from frostfold.serialization.reader import read
from tests.precision.models import KINDS, error, images, mlp, precisions, resnet, tokens
from tests.support import Model, conv, cube, export, needs_onednn, ops, randn, save, trained

SHARE_OF_BYTES = {"bf16": 0.51, "fp16": 0.51, "int8": 0.3}


@pytest.mark.parametrize(
    ("precision", "target", "bound"), [("bf16", "cpu", 0.01), ("fp16", "portable", 0.002), ("int8", "cpu", 0.03)]
)
@pytest.mark.parametrize("kind", KINDS)
@needs_onednn
def test_every_layer_changes_and_the_answers_stay_close(lowered, kind, precision, target, bound):
    build, make = KINDS[kind]
    model, x = build(), make()
    report, stock, loaded = lowered(model, make, precision, target=target)
    assert set(precisions(report).values()) == {precision}
    for module in (stock, loaded):
        assert 0 < error(module(x), model(x)) < bound
        assert module(x).is_contiguous()
    if kind == "mlp":
        assert report.after.weight_bytes < SHARE_OF_BYTES[precision] * report.before.weight_bytes
    assert (report.verification.top1_agreement is not None) == (kind in ("resnet", "language"))


def test_casts_between_neighbours_cancel_and_sensitive_ops_stay_wide(lowered):
    assert ops(lowered(resnet(), images, "bf16")[0])["_to_copy"] == 4  # around the convs, and around the head
    graph = frostfold.optimize(export(mlp(), tokens()), precision="bf16").program.graph
    dtypes = {
        str(n.target).split(".")[1].rstrip("_"): n.meta["val"].dtype
        for n in graph.nodes
        if "aten" in str(n.target) and n.users
    }
    assert dtypes.items() >= {"layer_norm": torch.float32, "gelu": torch.bfloat16, "add": torch.float32}.items()


@pytest.mark.skipif(not low_precision.is_native(torch.int8), reason="this processor has no VNNI")
def test_load_runs_int8_kernels(lowered):
    loaded = lowered(resnet(), images, "int8", target="cpu")[2]
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        loaded(images())
    names = [event.name for event in profile.function_events]
    assert (names.count("onednn::qconv_pointwise"), names.count("onednn::qlinear_pointwise")) == (3, 1)


@needs_onednn
def test_a_conv_takes_in_its_activation_or_its_residual_where_bf16_is_native(tmp_path, monkeypatch):
    def body(m, x):
        y = F.silu(m.first(x))
        return m.last(m.second(y) + y)

    model = Model(body, first=conv(), second=conv(), last=conv())
    frostfold.optimize(export(model, cube()), tmp_path / "out.pt2", precision="bf16", skip="merge-branches")
    program = read(tmp_path / "out.pt2")
    monkeypatch.setattr(low_precision, "is_native", lambda dtype: True)
    regions = OneDnn(takes_bf16=True, pack_per_call=False).claim(program, list(program.graph.nodes))
    first, second, last = (arguments(node) for (node,) in regions)
    assert (first["attr"], second["binary_attr"], last["attr"]) == ("swish", "add", "none")
    assert second["other"] is regions[0][0]


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("kind", ["mlp", "resnet"])
def test_inputs_unlike_any_in_calibration(lowered, kind, precision):
    build, make = KINDS[kind]
    model = build()
    loaded = lowered(model, make, precision, target="cpu", dynamic=[{0: Dim("batch", max=8)}])[2]
    for x in (make() * 1.7, make() * 1e3, make() * 1e-3, make() * 0, make()[:1], torch.cat([make(), make() * 1e4])):
        assert error(loaded(x)[0], model(x)[0]) < 0.05
    for poison in (torch.nan, torch.inf):
        x = make()
        x[0].view(-1)[5] = poison
        assert torch.equal(loaded(x).isfinite(), model(x).isfinite())


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@needs_onednn
def test_outliers_are_smoothed_into_the_norm(lowered, norm):
    def make():
        x = tokens()
        x[..., 3] *= 60
        return x

    model = Model(lambda m, x: m.linear(m.norm(x)), norm=norm(64), linear=nn.Linear(64, 64))
    model.linear.weight[:, 3] /= 60
    report, _, loaded = lowered(model, make, "int8")
    assert report.precision.layers[0].scheme == "per token, smoothed"
    assert sum(ops(report).values()) == 3  # the norm, dequantizing, and the layer
    assert error(loaded(x := make()), model(x)) < 0.015


@needs_onednn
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


def test_a_lowered_file_can_be_optimized_again(lowered, tmp_path):
    first = lowered(resnet(), images, "int8")[0]
    again = frostfold.optimize(tmp_path / "out.pt2", target="cpu").report
    assert again.verification.passed
    assert again.after.weight_bytes <= first.after.weight_bytes


def test_processors_without_bf16_or_vnni(tmp_path, saved_inputs):
    model, x = resnet(), images()
    source, inputs = save(tmp_path, model, x), saved_inputs(images)
    for precision in ("bf16", "int8"):
        frostfold.optimize(
            source, tmp_path / f"{precision}.pt2", precision=precision, target="cpu", inputs=inputs, verify=False
        )
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    script = """if True:
        import torch, frostfold
        x, expected = torch.load("case.pt")
        for path in ("bf16.pt2", "int8.pt2"):
            for module in (torch.export.load(path).module(), frostfold.load(path)):
                assert (module(x) - expected).norm() < 0.02 * expected.norm()
    """
    older = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | older, check=True)


def test_a_program_that_arrives_quantized_keeps_its_low_bit_weights():
    import torch.ao.quantization.fx._decomposed  # registers the ops that torchao's PT2E flow emits

    quantized, limits = torch.ops.quantized_decomposed, (-127, 127, torch.int8)

    def body(m, x):
        settings = (m.scales, m.zeros, 0, *limits)
        weight = quantized.dequantize_per_channel(quantized.quantize_per_channel(m.weight, *settings), *settings)
        return nn.functional.linear(x, weight)

    model = Model(body, weight=randn(64, 64), scales=torch.full((64,), 0.03), zeros=torch.zeros(64, dtype=torch.int64))
    result = frostfold.optimize(export(model, tokens()), target="cpu", precision="bf16")
    assert [value.dtype for value in result.report.folded] == ["int8"]
    assert result.report.after.weight_bytes < 0.3 * result.report.before.weight_bytes
    assert error(result.program.module()(x := tokens()), model(x)) < 1e-6


def test_int8_without_onednn_says_that_nothing_changed(lowered, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    report, *_ = lowered(Model(lambda m, x: m.layer(x), layer=nn.Linear(8, 8)), lambda: randn(2, 8), "int8")
    assert "No layer could be converted to int8" in " ".join(report.warnings)
    assert any("needs oneDNN" in refusal.detail for refusal in report.refusals)
