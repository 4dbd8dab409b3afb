import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import (
    TOLERANCES,
    Model,
    batch_norm,
    conv,
    cube,
    export,
    ops,
    optimized,
    parameter,
    randn,
    refusals,
    trained,
)

both_forms = pytest.mark.parametrize("decomposed", [False, True])
LAYERS = {
    "linear": lambda bias: (nn.Linear(4, 6, bias), (3, 4)),
    "conv1d": lambda bias: (nn.Conv1d(4, 6, 3, bias=bias), (2, 4, 6)),
    "grouped": lambda bias: (nn.Conv2d(4, 6, 2, groups=2, bias=bias), (2, 4, 6, 6)),
    "same": lambda bias: (nn.Conv2d(4, 6, 3, padding="same", bias=bias), (2, 4, 6, 6)),
    "conv3d": lambda bias: (nn.Conv3d(4, 6, 2, stride=2, bias=bias), (2, 4, 4, 4, 4)),
    "deconv": lambda bias: (nn.ConvTranspose1d(4, 6, 3, stride=2, output_padding=1, bias=bias), (2, 4, 6)),
    "grouped deconv": lambda bias: (nn.ConvTranspose2d(4, 6, 3, groups=2, bias=bias), (2, 4, 3, 3)),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_chain_folds_into_every_kind_of_layer(kind, bias):
    layer, sizes = LAYERS[kind](bias)

    def body(m, x):
        y = torch.add(m.k, m.norm(m.layer(x)) / (m.k.abs() + 1), alpha=2)
        return torch.sub(1.5 - y * m.k, m.k, alpha=0.5).neg() / 3

    model = Model(body, layer=layer, norm=batch_norm(6, max(len(sizes) - 2, 1)), k=randn(6, *[1] * (len(sizes) - 2)))
    report = optimized(model, randn(sizes), decomposed=not bias)
    assert (report.after.ops, report.after.weights) == (1, 2)


@both_forms
def test_batch_norm_folds_under_dynamic_shapes(decomposed):
    model = Model(lambda m, x: m.norm(m.conv(x)).view(x.shape[0], -1), conv=conv(), norm=batch_norm())
    calls = [(randn(batch, 4, height, 4),) for batch, height in ((1, 2), (5, 9))]
    report = optimized(model, cube(), dynamic=[{0: Dim("b"), 2: Dim("h")}], calls=calls, decomposed=decomposed)
    assert report.rule_counts["fold-affine"] == 1


def test_an_unbatched_conv_has_its_channels_first():
    assert optimized(Model(lambda m, x: m.conv(x) * m.k, conv=conv(), k=randn(4, 1, 1)), cube()[0]).after.ops == 1


def test_folds_across_views_that_keep_the_channels():
    model = Model(lambda m, x: m.conv(x).flatten(2).transpose(1, 2) * m.k + 1, conv=conv(), k=randn(4))
    assert optimized(model, cube()).rule_counts["fold-affine"] == 2


def test_a_scalar_folds_across_any_reshape():
    model = Model(lambda m, x: m.linear(x).view(3, 2, 2).transpose(0, 1) / 8, linear=nn.Linear(4, 4))
    assert "div" not in ops(optimized(model, randn(3, 4)))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.conv(x).reshape(2, 4, 16).reshape(2, 16, 4) * m.k, "another axis"),
        (lambda m, x: (y := m.conv(x)) * 2 + y.sin(), "also used"),
        (lambda m, x: m.conv(x) / (m.k * 0)[:, None, None], "not finite"),
    ],
)
def test_refusals(body, reason):
    assert reason in refusals(optimized(Model(body, conv=conv(), k=randn(4)), cube()), "fold-affine")


@pytest.mark.parametrize(
    "op", [lambda y, k: torch.div(y, k, rounding_mode="floor"), lambda y, k: k / y.exp(), lambda y, k: y * k.double()]
)
def test_other_arithmetic_stays(op):
    model = Model(lambda m, x: op(m.conv(x), m.k), conv=conv(), k=randn(4, 1, 1))
    # The conv rounds as fp32 does, whatever the dtype of the result is.
    report = optimized(model, cube(), tolerance=TOLERANCES[torch.float32])
    assert report.rule_counts["fold-affine"] == 0


def test_a_shared_weight_is_copied_only_within_the_allowance():
    model = Model(lambda m, x: m.linear(m.linear(x).sin()) * m.k, linear=nn.Linear(16, 16), k=randn(16))
    assert "mul" not in ops(optimized(model, randn(2, 16)))
    assert "--max-growth" in refusals(optimized(model, randn(2, 16), max_growth=0), "fold-affine")


@pytest.mark.parametrize("kind", ["linear", "conv1d", "grouped", "conv3d"])
def test_a_norm_folds_into_the_following_layer(kind):
    layer, sizes = LAYERS[kind](False)
    model = Model(lambda m, x: m.layer(m.norm(x)), layer=layer, norm=batch_norm(4, max(len(sizes) - 2, 1)))
    assert optimized(model, randn(sizes)).after.ops == 1


@pytest.mark.parametrize("kind", ["same", "deconv", "grouped deconv"])
def test_only_a_scale_folds_into_a_following_layer_that_pads(kind):
    layer, sizes = LAYERS[kind](True)
    model = Model(lambda m, x: m.layer((x + m.k) * m.k), layer=layer, k=randn(4, *[1] * (len(sizes) - 2)))
    report = optimized(model, randn(sizes))
    assert "mul" not in ops(report)
    assert "padding" in refusals(report, "fold-affine-forward")


def test_a_large_offset_is_subtracted_first():
    inputs = [(randn(3, 4) + 1e6,)]
    report = optimized(Model(lambda m, x: m.linear(x - 1e6), linear=nn.Linear(4, 4)), *inputs[0], calls=inputs)
    assert "precision" in refusals(report, "fold-affine-forward")


@both_forms
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_the_affine_part_of_a_norm_folds_into_all_its_readers(norm, decomposed):
    model = Model(
        lambda m, x: m.a(y := m.norm(x.float())) * m.b(y),
        norm=trained(norm(8)),
        a=nn.Linear(8, 4),
        b=nn.Linear(8, 4, False),
    )
    assert optimized(model, randn(2, 3, 8), decomposed=decomposed).after.weights == 2


@pytest.mark.parametrize(("values", "weights"), [(torch.float32, 1), (torch.bfloat16, 2), (torch.float16, 2)])
def test_a_gain_stays_out_of_a_large_weight_that_16_bits_hold(values, weights):
    model = nn.Sequential(trained(nn.RMSNorm(256)), nn.Linear(256, 256, bias=False).to(values).float())
    assert optimized(model, randn(2, 256)).after.weights == weights


def test_a_norm_that_also_feeds_a_residual_keeps_its_affine_part():
    model = Model(
        lambda m, x: m.linear(y := m.norm(x)).relu() + y, norm=trained(nn.LayerNorm(8)), linear=nn.Linear(8, 8)
    )
    assert optimized(model, randn(3, 8)).rewrites == []


def test_exact_leaves_out_what_rounds():
    model = Model(
        lambda m, x: F.dropout(m.norm(m.conv(x)), 0.5, False) * m.k.exp(),
        conv=conv(),
        norm=batch_norm(),
        k=parameter(4),
    )
    assert ops(optimized(model, cube(), exact=True, tolerance=0)) == {"conv2d": 1, "batch_norm": 1, "mul": 1}


def test_skip_turns_one_rule_off():
    model = Model(lambda m, x: m.norm(m.conv(x)), conv=conv(), norm=batch_norm())
    assert "batch_norm" in ops(optimized(model, cube(), skip="fold-affine"))


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


@pytest.mark.parametrize("sizes", [(4,), (4, 1), (2, 1, 1, 1), (1, 1, 4, 1, 1), (4, 4, 4)])
@pytest.mark.parametrize("op", [torch.mul, torch.add])
def test_constant_on_another_axis(check, op, sizes):
    check(Model(lambda m, x: op(m.conv(x), m.k), conv=conv(), k=randn(sizes)), cube())


def test_constant_on_the_left(check):
    model = Model(
        lambda m, x: (m.k - m.a(x), 0 + m.b(x), m.k / m.c(x).exp()), a=conv(), b=conv(), c=conv(), k=randn(4, 1, 1)
    )
    check(model, cube())


def test_alpha_and_beta(check):
    def body(m, x):
        return torch.add(m.conv(x), m.k, alpha=3), torch.addmm(m.bias, x.view(-1, 4), m.weight, beta=0.25, alpha=2)

    check(Model(body, conv=conv(), k=randn(4, 1, 1), bias=parameter(4), weight=parameter(4, 4)), cube())


def test_infinite_gate(check):
    gate = torch.tensor([1, torch.inf, 2, 0]).view(4, 1, 1)
    check(Model(lambda m, x: (m.conv(x) * m.gate).clamp(-1, 1), conv=conv(), gate=gate), cube())


def test_two_convs_with_two_scalars(check):
    check(Model(lambda m, x: 2.0 * m.a(x) + m.b(x) * -3.0, a=conv(), b=conv()), cube())


def test_square_transposed_conv(check):
    check(Model(lambda m, x: m.conv(x) * m.k, conv=nn.ConvTranspose2d(4, 4, 3), k=randn(4, 1, 1)), cube())


def test_small_shift_before_a_large_scale():
    x = 47.6 + 1e-3 * randn(16, 8)
    optimized(linear(lambda m, x: m.a((x - 47.6) / 1e-3)), x, calls=[(x,)], tolerance=2e-4)


def test_one_input_channel_underflows_fp16():
    spread = torch.tensor([6e4] + [1.0] * 7).half()
    x = torch.rand(16, 8).half() * spread
    model = Model(lambda m, x: F.linear(x / m.spread, m.w).float() * 1e3, w=(randn(8, 8) * 5e-4).half(), spread=spread)
    optimized(model, x, calls=[(x,)], tolerance=3e-2)


@pytest.mark.parametrize(("dtype", "cure"), [(torch.float16, "float32"), (torch.float64, "zero divisor")])
def test_the_cure_for_a_weight_that_is_not_finite_fits_its_dtype(dtype, cure):
    model = Model(lambda m, x: m.conv(x) / m.k, conv=conv().to(dtype), k=torch.zeros(4, 1, 1, dtype=dtype))
    (refusal,) = frostfold.preview(export(model, cube().to(dtype))).refusals
    assert cure in refusal.cure
