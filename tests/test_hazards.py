"""Small models on which constant folders and freezers go silently wrong. Verification is off."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import (
    Model,
    assert_behaves_like,
    batch_norm,
    conv,
    cube,
    export,
    ops,
    optimized,
    parameter,
    randn,
)

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["portable", "portable-decomposed", "cpu", "cpu-decomposed"])
def check(request, onednn_wins):
    target, _, decomposed = request.param.partition("-")
    return lambda *args, **options: optimized(*args, target=target, decomposed=bool(decomposed), **options)


def test_conv_and_batch_norm(check):
    report = check(Model(lambda m, x: m.norm(m.conv(x)).relu(), conv=conv(), norm=batch_norm()), cube())
    assert report.after.weights == 2


def test_weight_norm(check):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    assert check(Model(lambda m, x: m.layer(x), layer=layer), randn(1, 4, 8)).after.weights == 2


# State and in-place ops


def test_counter(check):
    check(Model(lambda m, x: x * m.count.add_(1), count=torch.ones(1)), randn(3))


def test_state_is_read_before_it_is_written(check):
    def body(m, x):
        new = m.memory * 0.5 + x
        m.memory.copy_(new)
        return new

    # Once it is decomposed, torch itself returns the buffer in the place of the new value.
    check(Model(body, memory=randn(3)), randn(3), scribble=False)


def test_state_is_written_through_a_view(check):
    def body(m, x):
        m.table[1].add_(x)
        return x + m.table.sum(0)

    check(Model(body, table=torch.zeros(2, 3)), randn(3))


@pytest.mark.parametrize(
    "alias",
    [
        lambda t: F.dropout(t, 0.5, False),
        lambda t: t.type_as(t),
        lambda t: t.float(),
        lambda t: t.contiguous(),
        lambda t: t.reshape(3, 1),
        lambda t: t.detach(),
        lambda t: torch.einsum("i->i", t),
        lambda t: torch.broadcast_tensors(t, t)[0],
        lambda t: torch.meshgrid(t, indexing="ij")[0],
        lambda t: torch.atleast_2d(t),
        lambda t: t.chunk(3)[1],
        lambda t: t.sum_to_size(3),
        lambda t: t.as_strided((2,), (1,), 1),
    ],
)
def test_state_is_written_through_an_alias_that_no_schema_need_declare(alias):
    def body(m, x):
        before = m.state.exp()
        alias(m.state).add_(1)
        return x * before + m.state.sin()

    optimized(Model(body, state=randn(3)), randn(3))


def test_two_buffers_share_storage_and_one_is_written():
    class Shared(Model):
        def __deepcopy__(self, memo):
            return build(self.whole.clone())

    def build(whole):
        return Shared(lambda m, x: m.whole.add_(1)[:2] * m.part.exp() + x, whole=whole, part=whole[1:3])

    optimized(build(randn(4)), randn(2))


def test_state_is_written_inside_regions():
    def body(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            m.count.mul_(2)
        return x * m.count.sqrt()

    optimized(Model(body, count=torch.ones(3)), randn(3))


def test_scratch_starts_from_a_weight(check):
    def body(m, x):
        total = 2 * m.start
        total += x
        return total.tanh()

    assert len(check(Model(body, start=parameter(3)), randn(3)).folded) == 1


@pytest.mark.parametrize("start", [torch.clone, torch.exp])
def test_scratch_is_assigned_by_slice(check, start):
    def body(m, x):
        row = start(m.template)
        row[:2] += x[:2]
        return 3 * row

    check(Model(body, template=randn(4)), randn(4))


def test_input_is_written(check):
    check(Model(lambda m, x: x.mul_(m.gain.exp()).sum(), gain=randn(3)), randn(3))


def test_input_is_written_between_a_conv_and_its_norm(check):
    def body(m, x):
        features = m.conv(x)
        x.zero_()
        return m.norm(features)

    check(Model(body, conv=conv(), norm=batch_norm()), cube())


def test_conv_output_is_written_before_its_norm(check):
    def body(m, x):
        features = m.conv(x)
        features[:, 0] = 1
        return m.norm(features)

    check(Model(body, conv=conv(), norm=batch_norm()), cube())


def test_a_write_through_reshape_still_reaches_a_conv_output(check):
    def body(m, x):
        features = m.conv(x) + 1
        features.reshape(-1)[::3] = 0
        return features

    check(Model(body, conv=conv()), cube())


def test_an_earlier_view_sees_an_in_place_op(check):
    def body(m, x):
        hidden = m.linear(x)
        first = hidden[0]
        return hidden.relu_() + first

    check(Model(body, linear=nn.Linear(4, 4)), randn(3, 4))


def test_as_strided_sees_the_original_layout(check):
    check(Model(lambda m, x: (m.conv(x) * 2).as_strided((5, 5), (7, 1), 3) + 1, conv=conv()), cube())


def test_training_mode_keeps_its_behaviour_and_is_reported(check):
    model = Model(
        lambda m, x: m.drop(m.norm(m.conv(x))) + m.norm.running_mean, conv=conv(), norm=batch_norm(), drop=nn.Dropout()
    )
    assert ".eval()" in check(model.train(), cube()).warnings[0]


# Outputs that the caller edits


def test_returned_constant_is_fresh(check):
    assert len(check(Model(lambda m, x: (x + 1, 8 * m.anchors), anchors=randn(3)), randn(3)).folded) == 1


def test_equal_outputs_stay_apart(check):
    check(Model(lambda m, x: (x * m.gain, x * m.gain), gain=randn(3)), randn(3))


@pytest.mark.parametrize("copy", [torch.clone, lambda t: t * 1, lambda t: t.t().reshape(-1).reshape(3, 2).clone().t()])
def test_a_returned_copy_stays_a_copy(check, copy):
    check(Model(lambda m, x: (copy(x), copy(m.weight), copy(x.exp()), x.exp()), weight=randn(2, 3)), randn(2, 3))


def test_a_returned_weight_is_state():
    optimized(Model(lambda m, x: (x * m.gain.exp(), m.gain[:2]), gain=randn(3)), randn(3))


# Random numbers


def test_random_constructor(check):
    check(Model(lambda m, x: x + torch.rand(3) - torch.rand(3)), randn(3))


def test_noise_on_weights(check):
    check(
        Model(lambda m, x: x * (m.mean + torch.randn_like(m.mean)) + F.dropout(m.mean, 0.5, True), mean=parameter(8)),
        randn(8),
    )


def test_an_unused_draw_still_advances_the_generator():
    optimized(Model(lambda m, x: [torch.rand(5), x + torch.rand(3)][1]), randn(3))


def test_noise_falls_in_the_original_memory_order(check):
    check(Model(lambda m, x: F.dropout(m.conv(x), 0.5, True), conv=conv()), cube())


# Size


def test_a_tiled_row_is_not_stored(check):
    report = check(Model(lambda m, x: x + m.row.repeat(1024, 256), row=randn(1, 4)), randn(1024, 1024))
    assert report.after.weight_bytes == 16


def test_a_tied_embedding_is_not_stored_twice(check):
    model = Model(lambda m, ids: m.words(ids).tanh() @ (0.25 * m.words.weight).t(), words=nn.Embedding(8192, 64))
    report = check(model, torch.randint(64, (5,)))
    assert report.after.weight_bytes <= report.before.weight_bytes + 4 * 8192


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda q, scale: q.to(torch.float32) * scale,
        lambda q, scale: q * scale,
        lambda q, scale: (q.to(torch.int32) - 3) * scale,
        lambda q, scale: ((q >> 4) & 15).float() * scale,
    ],
)
def test_int8_weights_stay_int8(check, dequantize):
    stored = torch.randint(-127, 127, (32, 32), dtype=torch.int8)
    report = check(
        Model(lambda m, x: F.linear(x, dequantize(m.q, m.scale)), q=stored, scale=torch.rand(32, 1) / 100), randn(2, 32)
    )
    assert report.after.weight_bytes == report.before.weight_bytes


def test_quantization_folds_and_dequantization_stays(check):
    quantized, settings = torch.ops.quantized_decomposed, (0.03, 0, -128, 127, torch.int8)

    def body(m, x):
        return F.linear(
            x, quantized.dequantize_per_tensor(quantized.quantize_per_tensor(m.weight, *settings), *settings)
        )

    assert check(Model(body, weight=randn(32, 32)), randn(2, 32)).after.weight_bytes == 32 * 32


# Batch norm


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


# Dtypes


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


def test_autocast_region(check):
    def body(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            product = m.left @ m.right
        return x @ product.float()

    assert check(Model(body, left=parameter(4, 4), right=parameter(4, 4)), randn(2, 4)).after.weights == 1


# Arithmetic with constants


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
    gate = torch.tensor([1, INF, 2, 0]).view(4, 1, 1)
    check(Model(lambda m, x: (m.conv(x) * m.gate).clamp(-1, 1), conv=conv(), gate=gate), cube())


def test_two_convs_with_two_scalars(check):
    check(Model(lambda m, x: 2.0 * m.a(x) + m.b(x) * -3.0, a=conv(), b=conv()), cube())


def test_square_transposed_conv(check):
    check(Model(lambda m, x: m.conv(x) * m.k, conv=nn.ConvTranspose2d(4, 4, 3), k=randn(4, 1, 1)), cube())


def test_siblings_with_mixed_biases(check):
    def body(m, x):
        return F.linear(x, m.q, m.q_bias), F.linear(x, m.k, m.k_bias), F.linear(x, m.v)

    weights = {name: parameter(4, 4) for name in "qkv"}
    check(Model(body, q_bias=parameter(4), k_bias=parameter(1, 4), **weights), randn(2, 4))


# Values that look alike


def test_signed_zeros(check):
    check(
        Model(lambda m, x: (x.abs() / m.plus, x.abs() / m.minus), plus=torch.zeros(3), minus=-torch.zeros(3)), randn(3)
    )


def test_scalars_that_compare_equal(check):
    def body(m, x):
        whole = x.long()
        return (
            torch.stack([1 / (x * 0.0), 1 / (x * -0.0), 1 / (-x.abs() * 0 + 0)]),
            (whole * 2).neg(),
            (whole * 2.0).neg(),
        )

    check(Model(body), randn(3))


def test_same_bits_in_another_dtype(check):
    model = Model(
        lambda m, x: (x[m.ints] + m.floats, m.ints + x.long()),
        ints=torch.zeros(3, dtype=torch.int32),
        floats=torch.zeros(3),
    )
    check(model, randn(3))


def test_times_zero_keeps_nan(check):
    calls = [(torch.tensor([NAN, INF, value]),) for value in (1.0, 2.0)]
    check(Model(lambda m, x: x * 0 + x * m.zeros, zeros=torch.zeros(3)), randn(3), calls=calls)


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.hardsigmoid, F.silu])
def test_nan_survives_an_activation(check, activation):
    spoiled = cube()
    spoiled[0, 0, 0, 0] = NAN
    model = Model(lambda m, x: (activation(m.a(x)), activation(m.b(x.log()))), a=conv(), b=conv())
    check(model, cube(), calls=[(spoiled,), (cube(),)])


# Dynamic shapes and control flow


def test_positions_and_mask_of_dynamic_length(check):
    def body(m, x):
        batch, length = x.shape[:2]
        return torch.ones(length, length).tril() @ (x + (0.1 * m.positions)[:length]) + (2 * m.token).expand(
            batch, 1, 4
        )

    model = Model(body, positions=parameter(16, 4), token=parameter(1, 1, 4))
    calls = [(randn(batch, length, 4),) for batch, length in ((2, 3), (3, 5), (8, 15), (1, 1))]
    report = check(model, randn(2, 5, 4), dynamic=[{0: Dim("batch", max=8), 1: Dim("length", max=15)}], calls=calls)
    assert {"positions", "token"} <= {source for value in report.folded for source in value.sources}


def test_cond_with_weights(check):
    model = Model(
        lambda m, x: torch.cond(x.sum() > 0, lambda t: t * m.a.exp(), lambda t: t - m.a.sin(), (x,)), a=randn(3)
    )
    report = check(model, torch.rand(3), calls=[(torch.rand(3) * sign,) for sign in (1, -1, 1)])
    assert ops(report).keys().isdisjoint({"exp", "sin"})


def test_constant_ops_with_several_results(check):
    def body(m, x):
        (low, high), (values, order) = (2 * m.weight).chunk(2), m.weight.sort()
        return x * low + high + values[:2] + order[:2]

    assert ops(check(Model(body, weight=parameter(4)), randn(2))).keys() <= {"mul", "add", "add_"}


# What files lose


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot save uint32")
def test_uint32_on_the_way(check):
    check(Model(lambda m, x: x + m.ids.to(torch.uint32).to(torch.float32), ids=torch.arange(3)), randn(3))


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_lazily_conjugated_buffer(tmp_path, target):
    model = Model(
        lambda m, x: (x * m.z).imag + (x * m.w.conj()).imag,
        z=randn(3, dtype=torch.cfloat),
        w=randn(3, dtype=torch.cfloat),
    )
    program = export(model, randn(3))
    model.z = program.state_dict["z"] = model.z.conj()
    frostfold.optimize(program, tmp_path / "out.pt2", target=target, verify=False)
    assert_behaves_like(model, torch.export.load(tmp_path / "out.pt2").module(), [(randn(3),)])
