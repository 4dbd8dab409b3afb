import pytest
import torch
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, batch_norm, conv, cube, export, ops, optimized, randn, refusals


def test_conv_and_batch_norm(check):
    report = check(Model(lambda m, x: m.norm(m.conv(x)).relu(), conv=conv(), norm=batch_norm()), cube())
    assert report.after.weights == 2


def test_conv_is_also_used_without_its_norm(check):
    check(Model(lambda m, x: (m.norm(m.conv(x)), m.conv(x.flip(0))), conv=conv(), norm=batch_norm()), cube())


def test_conv_output_has_other_readers(check):
    def body(m, x):
        features = m.conv(x)
        return m.norm(features).clamp(-0.5, 0.5), features.clamp(-0.1, 0.1), features.floor()

    check(Model(body, conv=conv(), norm=batch_norm()), cube())


def test_grouped_transposed_conv(check):
    model = Model(lambda m, x: m.norm(m.conv(x)), conv=nn.ConvTranspose2d(4, 4, 3, groups=2), norm=batch_norm())
    assert check(model, cube()).after.weights == 2


@pytest.mark.parametrize(("sizes", "features"), [((2, 4, 4), 4), ((2, 3, 2, 4), 5)])
def test_norm_over_another_axis_than_the_features(check, sizes, features):
    norm = batch_norm(sizes[1], len(sizes) - 2)
    check(Model(lambda m, x: m.norm(m.linear(x)), linear=nn.Linear(4, features), norm=norm), randn(sizes))


def test_norm_without_running_statistics(check):
    check(Model(lambda m, x: m.norm(m.conv(x)), conv=conv(), norm=batch_norm(track_running_stats=False)), cube())


def test_norm_before_a_padded_conv(check):
    check(Model(lambda m, x: m.conv(m.norm(x)), conv=conv(), norm=batch_norm(affine=False)), cube())


def test_bf16_conv_with_an_fp32_norm(check):
    model = Model(lambda m, x: m.norm(m.conv(x)), conv=conv(bias=False).bfloat16(), norm=batch_norm())
    assert check(model, cube().bfloat16()).after.weights == 2


@pytest.mark.parametrize(("weight", "variance", "gain", "magnitude"), [(60, 1e-7, 5, 1e-2), (1e-3, 1e6, 1e-2, 1e4)])
def test_folded_weight_does_not_fit_fp16(check, weight, variance, gain, magnitude):
    layer, norm = conv(kernel_size=1, padding=0, bias=False), nn.BatchNorm2d(4)
    with torch.no_grad():
        layer.weight.copy_(weight * torch.eye(4)[..., None, None])
        norm.running_var.fill_(variance)
        norm.weight.fill_(gain)
    inputs = [((cube() * magnitude).half(),) for _ in range(3)]
    report = check(Model(lambda m, x: m.norm(m.conv(x)), conv=layer.half(), norm=norm), *inputs[0], calls=inputs)
    assert "batch_norm" in ops(report)


def test_a_norm_that_no_layer_takes_becomes_a_scale_and_shift(check):
    def body(m, x):
        y = m.a(x)
        return m.b(m.norm(torch.cat([y, y.sin()], 1)).relu())

    report = check(Model(body, a=conv(), b=conv(in_channels=8), norm=batch_norm(8)), cube())
    assert (report.rule_counts["batch-norm-to-affine"], report.after.weights) == (1, 6)


@pytest.mark.parametrize(
    ("body", "dtype", "mean", "reason"),
    [
        (lambda m, x: m.norm(x), torch.float32, 0, "another dtype"),
        (lambda m, x: m.norm(x.bfloat16()), torch.bfloat16, 0, "half precision"),
        (lambda m, x: m.norm(x.float()), torch.float32, 1e6, "lose precision"),
    ],
)
def test_a_norm_that_stays_has_a_reason(body, dtype, mean, reason):
    model = Model(body, norm=batch_norm())
    model.norm.running_mean += mean
    report = frostfold.preview(export(model, cube().to(dtype)))
    assert "batch_norm" in ops(report)
    assert reason in refusals(report, "batch-norm-to-affine")


@pytest.mark.parametrize(
    "reader",
    [
        lambda z, y: z.reshape_as(y),
        lambda z, y: z.view_as(y).type_as(y),
        lambda z, y: z.view(y.shape) + torch.ones_like(y),
        lambda z, y: z.view(y.shape) * z.sum().expand_as(y) + y.new_ones(y.shape[2]),
    ],
)
@pytest.mark.parametrize("dynamic", [None, [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}]])
def test_a_reader_of_the_shape_or_dtype_stops_no_fold(reader, dynamic):
    def body(m, x):
        y = m.conv(x)
        return reader(m.norm(y.unsqueeze(-1)), y)

    model = Model(body, conv=nn.Conv1d(4, 4, 3, stride=2), norm=batch_norm())
    calls = dynamic and [(randn(3, 4, 12),)]
    assert optimized(model, randn(2, 4, 9), dynamic=dynamic, calls=calls).rule_counts["fold-affine"] == 1
