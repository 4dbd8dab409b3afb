"""Linear fusion, sibling merges and reparameterisation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from sample_models.hub import Adapter
from tests.support import Model, batch_norm, conv, cube, ops, optimized, parameter, randn, refusals

both_forms = pytest.mark.parametrize("decomposed", [False, True])
DYNAMIC = {"dynamic": [{0: Dim("batch"), 1: Dim("length")}], "calls": [(randn(1, 1, 8),), (randn(4, 7, 8),)]}


@both_forms
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x @ m.weight + m.bias,
        lambda m, x: m.bias + torch.matmul(x, m.weight.t().contiguous().T),
        lambda m, x: torch.addmm(m.bias, x.view(-1, 8), m.weight).view(*x.shape[:2], 6),
        lambda m, x: torch.addmm(m.bias[None], x.view(-1, 8), m.weight, beta=0.5, alpha=2).view(*x.shape[:2], 6),
        lambda m, x: torch.addmm(m.bias * torch.nan, x.view(-1, 8), m.weight, beta=0).view(*x.shape[:2], 6),
    ],
)
def test_products_become_linear(body, decomposed):
    report = optimized(
        Model(body, weight=parameter(8, 6), bias=parameter(6)), randn(2, 3, 8), decomposed=decomposed, **DYNAMIC
    )
    assert ops(report) == {"linear": 1}


def test_rows_with_gaps_are_still_packed_before_the_product():
    model = Model(lambda m, x: m.linear(x.transpose(1, 2).reshape(-1, 8)).view(2, 4, 3, 6), linear=nn.Linear(8, 6))
    assert ops(optimized(model, randn(2, 3, 4, 8)))["reshape"] == 2


def test_a_batch_of_matrices_is_no_linear_layer():
    assert ops(optimized(Model(lambda m, x: x @ m.weight, weight=parameter(2, 8, 6)), randn(2, 3, 8))) == {"matmul": 1}


@both_forms
def test_siblings_merge_with_mixed_widths_and_biases(decomposed):
    layers = nn.ModuleList(nn.Linear(8, width, bias) for width, bias in ((4, True), (2, False), (6, True), (1, False)))
    model = Model(lambda m, x: torch.cat([layer(x).view(x.shape[0], -1).sin() for layer in m.layers], 1), layers=layers)
    assert ops(optimized(model, randn(2, 3, 8), decomposed=decomposed, **DYNAMIC))["linear"] == 1


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_sibling_convs_merge_only_if_they_slide_alike(kind):
    layers = {
        "a": kind(4, 2, 3, padding=1),
        "b": kind(4, 2, 3, padding=1, bias=False),
        "c": kind(4, 2, 3, padding=2, dilation=2),
    }
    report = optimized(Model(lambda m, x: m.a(x) * m.b(x) * m.c(x), **layers), cube())
    assert report.rule_counts["merge-siblings"] == 1
    assert sum(count for op, count in ops(report).items() if "conv" in op) == 2


def test_grouped_siblings_stay_apart():
    assert optimized(Model(lambda m, x: m.a(x) * m.b(x), a=conv(groups=2), b=conv(groups=2)), cube()).rewrites == []


def test_siblings_stay_apart_if_a_constant_layer_that_is_too_large_to_fold_shares_their_weights():
    def body(m, x):
        return m.a(x) @ m.b(m.table).T + m.b(x) @ m.a(m.table).T

    model = Model(body, a=nn.Linear(8, 32), b=nn.Linear(8, 32), table=randn(64, 8))
    assert "cat" not in ops(optimized(model, randn(3, 8), max_growth=0))


def test_returned_siblings_stay_apart():
    report = optimized(Model(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(8, 4), b=nn.Linear(8, 4)), randn(3, 8))
    assert "tensor of its own" in refusals(report, "merge-siblings")


def test_heads_are_cut_once_for_all_siblings():
    def body(m, x):
        heads = (layer(x).view(*x.shape[:2], -1, 2).transpose(1, 2) for layer in m.layers)
        return F.scaled_dot_product_attention(*heads, enable_gqa=True).sum(1)

    model = Model(body, layers=nn.ModuleList(nn.Linear(8, width) for width in (8, 4, 4)))
    assert (
        ops(optimized(model, randn(2, 3, 8), **DYNAMIC)).items() >= {"linear": 1, "reshape": 1, "transpose": 1}.items()
    )


@both_forms
@pytest.mark.parametrize("dora", [False, True])
def test_adapters_merge(dora, decomposed):
    model = Model(lambda m, x: m.layer(x), layer=Adapter(nn.Linear(8, 6), dora=dora, rank=2))
    report = optimized(model, randn(2, 3, 8), decomposed=decomposed, max_growth=0, **DYNAMIC)
    assert (ops(report), report.after.weights) == ({"linear": 1}, 2)


def test_a_conv_adapter_merges():
    layers = {"base": conv(), "down": conv(out_channels=1), "up": nn.Conv2d(1, 4, 1)}
    assert optimized(Model(lambda m, x: m.base(x) + 0.5 * m.up(m.down(x)), **layers), cube()).after.ops == 1


@pytest.mark.parametrize(
    "parametrize", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
)
def test_parametrizations_fold(parametrize):
    assert optimized(Model(lambda m, x: m.conv(x), conv=parametrize(conv())), cube()).after.ops == 1


def test_weight_standardisation_folds():
    def body(m, x):
        weight = F.batch_norm(m.weight.reshape(1, 4, -1), None, None, m.gain, training=True, momentum=0.0)
        return F.conv2d(x, weight.reshape_as(m.weight))

    report = optimized(Model(body, weight=parameter(4, 4, 3, 3), gain=parameter(4)), cube())
    assert (report.after.ops, report.warnings) == (1, [])


@both_forms
@pytest.mark.parametrize(("groups", "dilation"), [(1, 1), (2, 2)])
def test_repvgg_branches_merge(groups, dilation, decomposed):
    wide = nn.Sequential(conv(groups=groups, dilation=dilation, padding=dilation), batch_norm())
    narrow = nn.Sequential(conv(groups=groups, kernel_size=1, padding=0), batch_norm())
    flat = conv(groups=groups, kernel_size=(1, 3), padding=(0, dilation), dilation=dilation)
    model = Model(
        lambda m, x: m.narrow(x) + m.skip(x) + m.wide(x) - m.flat(x),
        wide=wide,
        narrow=narrow,
        flat=flat,
        skip=batch_norm(),
    )
    assert optimized(model, cube(), decomposed=decomposed).after.ops == 1


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (lambda: conv(), lambda: conv(dilation=2, padding=2), "line up"),
        (lambda: conv(), lambda: conv(groups=2), "groups"),
        (
            lambda: conv(kernel_size=(1, 3), padding=(0, 1)),
            lambda: conv(kernel_size=(3, 1), padding=(1, 0)),
            "more work",
        ),
        (lambda: conv(stride=2), lambda: conv(stride=2, kernel_size=2, padding=0), "line up"),
    ],
)
def test_branches_that_do_not_merge(first, second, reason):
    assert reason in refusals(
        optimized(Model(lambda m, x: m.a(x) + m.b(x), a=first(), b=second()), cube()), "merge-branches"
    )


def test_consecutive_linears_merge_where_that_is_less_work():
    def stack(width):
        return Model(lambda m, x: m.b(m.a(x)), a=nn.Linear(8, width), b=nn.Linear(width, 8))

    assert ops(optimized(stack(16), randn(3, 8))) == {"linear": 1}
    assert "more work" in refusals(optimized(stack(2), randn(3, 8)), "merge-consecutive")


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


def test_siblings_with_mixed_biases(check):
    def body(m, x):
        return F.linear(x, m.q, m.q_bias), F.linear(x, m.k, m.k_bias), F.linear(x, m.v)

    weights = {name: parameter(4, 4) for name in "qkv"}
    check(Model(body, q_bias=parameter(4), k_bias=parameter(1, 4), **weights), randn(2, 4))


def test_large_shift_inside_merged_branches():
    x = 1e6 + randn(16, 8)
    model = linear(lambda m, x: m.a(x - 1e6) + m.b(x - m.mean), b=nn.Linear(8, 8), mean=1e6 + randn(8))
    optimized(model, x, calls=[(x,)], tolerance=2e-4)


def test_addmm_with_alpha_zero_does_not_read_its_matrices():
    model = Model(lambda m, x: torch.addmm(m.b, x, m.w, alpha=0), w=randn(8, 8), b=randn(8))
    optimized(model, randn(3, 8), calls=[(torch.full((3, 8), torch.nan),)])


def test_a_narrow_sibling_does_not_misalign_the_operands_of_attention():
    def body(m, x):
        *heads, gate = (layer(x) for layer in m.layers)
        return F.scaled_dot_product_attention(*(head[:, None] for head in heads)).sum((1, 3)) * gate.sum(-1)

    model = Model(body, layers=nn.ModuleList(nn.Linear(8, width) for width in (8, 8, 8, 2)))
    assert [value.shape for value in optimized(model, randn(2, 3, 8)).folded] == [[24, 8], [24]]
