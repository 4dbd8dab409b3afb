"""Sizes of one, half precision, NaNs and odd arguments, where a rule's usual reasoning fails. Verification is off."""

import logging.handlers

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, assert_close, batch_norm, cube, export, ops, optimized, randn, trained

NAN, INF = float("nan"), float("inf")
LENGTH, BATCH = [{1: Dim.DYNAMIC}], [{0: Dim("batch", min=1)}]


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


def attention(m, q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def masked_attention(m, q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def test_mkl_with_fewer_rows_than_recorded(onednn_wins):
    onednn_wins.update({"ATen": 5.0, "MKL packed": 1.0})
    model = linear(lambda m, x: m.a(x[:, -2:]))
    optimized(model, randn(2, 5, 8), dynamic=LENGTH, calls=[(randn(2, 1, 8),)], target="cpu")


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: torch.ones_like(m.a(x)[:, :2]).sum(1) + x[:, 0],
        lambda m, x: x[:, :2].expand(2, 2, 8).sum(1),
        lambda m, x: x[:, -2:].flatten(1).unsqueeze(1) * 2,
        lambda m, x: m.a(x).unflatten(-1, (2, 4))[:, -2:-1] * 2,
    ],
    ids=["static-constructor", "no-op", "merge-views", "unread-work"],
)
def test_slice_is_shorter_than_recorded(body):
    optimized(linear(body), randn(2, 5, 8), dynamic=LENGTH, calls=[(randn(2, 1, 8),)])


@pytest.mark.parametrize(
    "body",
    [lambda m, x: x.squeeze(0).unsqueeze(-1).unsqueeze(-1) * 2, lambda m, x: m.a(y := x.squeeze(0)) * m.b(y)],
    ids=["merge-views", "merge-siblings"],
)
def test_rank_after_a_dynamic_squeeze(body):
    optimized(linear(body, b=nn.Linear(8, 8)), randn(3, 8), dynamic=BATCH, calls=[(randn(1, 8),)])


def test_squeeze_of_a_size_pinned_to_one():
    model = linear(lambda m, x: m.a(x).squeeze(0) * 2)
    with pytest.raises(frostfold.UnusableInput, match="another shape"):
        optimized(model, randn(3, 8), dynamic=BATCH, pin={"inputs_0.0": 1})


def test_bias_with_gaps_in_a_kernel_chosen_at_load(onednn_wins):
    onednn_wins.update({"ATen": 5.0, "oneDNN packed": 1.0})
    model = Model(lambda m, x: F.linear(x, m.w, m.b.expand(8)), w=randn(8, 8), b=randn(1))
    optimized(model, randn(3, 8), target="cpu")


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -65504.0), (torch.bfloat16, -1e4)])
def test_half_precision_mask_absorbs_the_scores_of_a_padded_row(dtype, fill):
    mask = torch.zeros(1, 1, 6, 6, dtype=dtype)
    mask[:, :, 0] = fill
    inputs = (*(randn(1, 2, 6, 8).to(dtype) for _ in "qkv"), mask)
    optimized(Model(masked_attention), *inputs, calls=[inputs])


def test_nan_query_in_short_attention():
    q, k, v = (randn(1, 2, 4, 8) for _ in "qkv")
    spoiled = q.clone()
    spoiled[0, 0, 1, 0] = NAN
    optimized(Model(attention), q, k, v, calls=[(spoiled, k, v)])


def test_mean_of_nothing_before_a_fused_relu(onednn_wins):
    model = linear(lambda m, x, chosen: m.a(x[chosen].mean(0, True)).relu())
    x, chosen = randn(3, 8), torch.tensor([True, True, False])
    optimized(model, x, chosen, calls=[(x, torch.zeros_like(chosen))], target="cpu")


def test_complex_nan_before_a_fused_relu(onednn_wins):
    x = randn(3, 8, dtype=torch.complex64)
    optimized(linear(lambda m, x: m.a(x.abs()).relu()), x, calls=[(x * NAN,)], target="cpu")


def test_overflow_from_ordinary_inputs_before_a_fused_relu(onednn_wins):
    x = randn(3, 8)
    model = linear(lambda m, x: m.a((y := x * x * x * x * x) - y * 2).relu())
    optimized(model, x, calls=[(x * 1e8,)], target="cpu")


def test_small_shift_before_a_large_scale():
    x = 47.6 + 1e-3 * randn(16, 8)
    optimized(linear(lambda m, x: m.a((x - 47.6) / 1e-3)), x, calls=[(x,)], tolerance=2e-4)


def test_large_shift_inside_merged_branches():
    x = 1e6 + randn(16, 8)
    model = linear(lambda m, x: m.a(x - 1e6) + m.b(x - m.mean), b=nn.Linear(8, 8), mean=1e6 + randn(8))
    optimized(model, x, calls=[(x,)], tolerance=2e-4)


def test_one_input_channel_underflows_fp16():
    spread = torch.tensor([6e4] + [1.0] * 7).half()
    x = torch.rand(16, 8).half() * spread
    model = Model(lambda m, x: F.linear(x / m.spread, m.w).float() * 1e3, w=(randn(8, 8) * 5e-4).half(), spread=spread)
    optimized(model, x, calls=[(x,)], tolerance=3e-2)


def test_explicit_layout_before_group_norm():
    model = Model(lambda m, x: m.norm(x.clone(memory_format=torch.contiguous_format) * 2), norm=nn.GroupNorm(2, 4))
    other_layout = (cube() + 1e3).contiguous(memory_format=torch.channels_last)
    optimized(model, cube(), calls=[(other_layout,)], tolerance=1e-3)


def test_explicit_layout_of_an_output():
    model = Model(lambda m, x: (x * 2).clone(memory_format=torch.contiguous_format))
    optimized(model, randn(4, 4), calls=[(randn(4, 4).t(),)])


def test_type_as_may_return_the_input_itself():
    model = Model(lambda m, x: x.type_as(m.w) * 2, w=randn(1))
    optimized(model, randn(3).double(), calls=[(randn(3),)], target="cpu")


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_narrower_weight():
    model = Model(lambda m, x: F.rms_norm(x, [8], m.w), w=randn(8).bfloat16())
    optimized(model, randn(3, 8), target="cpu")


def test_addmm_with_alpha_zero_does_not_read_its_matrices():
    model = Model(lambda m, x: torch.addmm(m.b, x, m.w, alpha=0), w=randn(8, 8), b=randn(8))
    optimized(model, randn(3, 8), calls=[(torch.full((3, 8), NAN),)])


def test_shift_after_an_fp32_layer_norm_on_bf16():
    model = Model(lambda m, x: m.norm(x) + m.shift, norm=trained(nn.LayerNorm(8)), shift=randn(8).bfloat16())
    optimized(model, randn(3, 8).bfloat16())


def test_input_that_requires_grad():
    model = linear(lambda m, x: m.a(x).relu_() * m.b(x).relu_(), b=nn.Linear(8, 8))
    x = randn(1, 8, requires_grad=True)
    program = export(model, x)
    expected = program.module()(x)
    assert_close(frostfold.optimize(program).program.module()(x), expected)


def test_constant_that_fails_in_a_branch_never_taken():
    def body(m, x):
        return torch.cond(x.sum() > 1e3, lambda x: x @ torch.linalg.inv(m.w), lambda x: x.sin(), (x,))

    optimized(Model(body, w=torch.zeros(8, 8)), randn(3, 8))


def test_attention_over_no_keys():
    q, k, keys = randn(1, 2, 5, 8), randn(1, 2, 6, 8), Dim("keys", min=0)
    model = Model(lambda m, q, k, mask: masked_attention(m, q, k, k, mask))
    optimized(model, q, k, randn(6), dynamic=[None, {2: keys}, {0: keys}], calls=[(q, k[:, :, :0], randn(0))])


def test_probing_autocast_logs_no_traceback(monkeypatch):
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.einsum("ab,cb", x, m.a(x))

    program = export(linear(body), randn(3, 8))
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [handler])
    frostfold.preview(program)
    assert not [record.getMessage() for record in handler.buffer if record.levelno >= logging.ERROR]


def test_attention_with_baddbmm():
    model = Model(lambda m, q, k, v, bias: bias.baddbmm(q, k.mT, alpha=0.3).softmax(-1) @ v)
    report = optimized(model, *(randn(2, 6, 8) for _ in "qkv"), randn(2, 1, 6))
    assert "scaled_dot_product_attention" in ops(report)


def test_attention_with_einsum():
    def body(m, q, k, v):
        return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)

    assert "scaled_dot_product_attention" in ops(optimized(Model(body), *(randn(2, 2, 6, 8) for _ in "qkv")))


def test_a_returned_view_of_an_input_stays_one():
    optimized(Model(lambda m, x: F.dropout(x[:, 1:2], 0.5, False).transpose(1, 1)), randn(3, 4), dynamic=BATCH)


def test_layout_after_batch_norm_of_a_transposed_image(onednn_wins):
    model = Model(lambda m, x: m.norm(m.conv(x).sin().mT), conv=nn.Conv2d(4, 4, 2), norm=trained(nn.BatchNorm2d(4)))
    optimized(model, cube(), target="cpu")


def test_layout_where_two_paths_from_a_conv_meet(onednn_wins):
    optimized(Model(lambda m, x: (y := m.conv(x)) + y.sin().cos(), conv=nn.Conv2d(4, 4, 2)), cube(), target="cpu")


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_output_has_eagers_layout_after_a_batch_norm_of_a_permuted_input(decomposed):
    def forward(m, x):
        y = m.norm(x.transpose(1, 2))
        return y * (y.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt()

    report = optimized(Model(forward, norm=batch_norm(4, 1)), randn(3, 4, 4), decomposed=decomposed)
    assert "rms_norm" in report.after.ops_by_kind
