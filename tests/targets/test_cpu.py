import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.targets import tuning
from tests.support import Model, batch_norm, conv, cube, export, needs_onednn, ops, optimized, parameter, randn, trained

LINEAR, CONV = "mkldnn._linear_pointwise", "mkldnn._convolution_pointwise"


@pytest.fixture
def lowered(onednn_wins):
    return lambda *args, **options: optimized(*args, target="cpu", **options)


@pytest.mark.parametrize("kernel", ["oneDNN", "oneDNN transposed"])
@pytest.mark.parametrize(
    "epilogue",
    [F.gelu, F.silu, F.hardswish, torch.tanh, torch.sigmoid, F.leaky_relu, lambda y: F.gelu(y, approximate="tanh")],
)
def test_activations_fuse_into_linear(lowered, onednn_wins, epilogue, kernel):
    onednn_wins[kernel] = 1
    calls = [(randn(rows, 3, 8),) for rows in (0, 1, 70)]
    report = lowered(
        Model(lambda m, x: epilogue(m.linear(x)), linear=nn.Linear(8, 6)),
        randn(2, 3, 8),
        dynamic=[{0: Dim("n")}],
        calls=calls,
    )
    assert (ops(report), report.kernels[0].stored) == ({LINEAR: 1}, kernel)


def test_residuals_and_gates_fuse(lowered, onednn_wins):
    def body(m, x):
        x = m.first(x).exp()
        return x + m.down(F.silu(m.gate(x)) * m.up(x))

    model = Model(body, **{name: nn.Linear(8, 8) for name in ("first", "gate", "up", "down")})
    assert ops(lowered(model, randn(2, 3, 8), skip="merge-siblings")) == {LINEAR: 4, "exp_": 1}


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 6, (3, 2), groups=2, dilation=(2, 1), bias=False), (2, 4, 7, 5)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4, padding="same"), (2, 4, 7, 5)),
        (lambda: nn.Conv2d(1, 6, 3), (2, 1, 7, 5)),
        (lambda: nn.Conv3d(4, 6, 2), (2, 4, 5, 3, 4)),
        (lambda: nn.ConvTranspose1d(4, 6, 4, stride=2, padding=1), (2, 4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2), (2, 4, 5, 3)),
        (lambda: nn.ConvTranspose3d(4, 6, 2, stride=2), (2, 4, 5, 3, 2)),
    ],
)
def test_every_kind_of_conv_is_lowered_and_keeps_the_callers_layout(lowered, layer, sizes):
    calls = [(randn(batch, sizes[1], length, *sizes[3:]),) for batch, length in ((1, 6), (3, 12))]
    report = lowered(
        Model(lambda m, x: F.silu(m.layer(x)), layer=layer()),
        randn(sizes),
        dynamic=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}],
        calls=calls,
    )
    assert report.rule_counts["cpu-kernel"] == report.rule_counts["cpu-epilogue"] == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_conv_can_be_a_product(lowered, onednn_wins, stride):
    onednn_wins["oneDNN product"] = 1
    model = Model(
        lambda m, x: m.b(y := m.a(x).tanh()) + y[..., ::stride, ::stride], a=conv(), b=nn.Conv2d(4, 4, 1, stride)
    )
    assert ops(lowered(model, randn(2, 4, 5, 6)))[LINEAR] == 1


def residual_network():
    def body(m, x):
        x = F.max_pool2d(m.norm(m.stem(x)).relu(), 2)
        return (x + m.second(F.relu6(m.first(x)))).relu()

    return Model(body, stem=conv(), norm=batch_norm(), first=conv(), second=conv())


def test_channels_last_is_converted_only_at_the_edges(lowered):
    left = ops(lowered(residual_network(), cube()))
    assert (left[CONV], left["contiguous"], "add" in left) == (3, 2, False)


def test_a_nan_weight_is_not_hidden_by_a_clamp(lowered):
    model = residual_network()
    model.first.weight.data[0, 0, 1, 1] = math.nan
    assert ops(lowered(model, cube()))[CONV] == 3


def test_aten_stays_where_it_is_faster(lowered, onednn_wins):
    onednn_wins["ATen"] = 1
    assert "cpu-kernel" not in lowered(residual_network(), cube()).rule_counts


def test_aten_stays_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert optimized(residual_network(), cube(), target="cpu").kernels == []


@pytest.mark.parametrize(("convs", "is_lowered"), [(1, False), (2, True)])
def test_a_slightly_slower_conv_is_taken_only_for_the_sake_of_other_convs(lowered, onednn_wins, convs, is_lowered):
    onednn_wins["oneDNN"] = 120
    model = Model(
        lambda m, x: m.layers(x), layers=nn.Sequential(*(nn.Sequential(conv(), nn.ReLU()) for _ in range(convs)))
    )
    assert ops(lowered(model, cube())).get(CONV, 0) == (convs if is_lowered else 0)


def test_a_conv_is_timed_with_the_conversion_that_it_needs(lowered):
    first, *others = lowered(residual_network(), cube()).kernels
    assert (first.layer.endswith("from channels-first"), first.layers) == (True, 1)
    assert [(other.layer.endswith("channels-first"), other.layers) for other in others] == [(False, 2)]


def test_a_layer_before_a_floor_keeps_its_kernel_and_is_reported_so(lowered):
    report = lowered(Model(lambda m, x: m.linear(x).floor(), linear=nn.Linear(8, 8)), randn(2, 8))
    assert (LINEAR in ops(report), [choice.stored for choice in report.kernels]) == (False, ["ATen"])


def test_a_shared_weight_keeps_aten_if_only_a_copy_would_be_faster(lowered, onednn_wins):
    onednn_wins.update({"oneDNN transposed": 1, "oneDNN": 200})
    model = Model(lambda m, ids: F.linear(m.words(ids), m.words.weight), words=nn.Embedding(20, 8))
    assert ops(lowered(model, torch.arange(5), max_growth=0)) == {"embedding": 1, "linear": 1}


def test_a_tied_weight_keeps_its_layout(lowered, onednn_wins):
    onednn_wins["oneDNN transposed"] = 1
    model = Model(lambda m, ids: F.linear(m.words(ids), m.words.weight), words=nn.Embedding(20, 8))
    report = lowered(model, torch.arange(5), max_growth=0)
    assert (ops(report), report.after.weights) == ({"embedding": 1, LINEAR: 1}, 1)


def test_uneven_padding_becomes_a_crop(lowered):
    for size, sides in ((8, (0, 1, 0, 1)), (7, (1, 2, 0, 1))):
        model = Model(
            lambda m, x, sides=sides: m.conv(F.pad(x, sides)).relu(), conv=conv(kernel_size=5, stride=2, padding=0)
        )
        assert "pad" not in ops(lowered(model, randn(2, 4, size, size)))


def test_group_norm_keeps_its_precision_where_the_mean_is_large(lowered):
    model = Model(
        lambda m, x: m.norm(m.conv(x).sin() + 300), conv=nn.Conv2d(4, 32, 3), norm=trained(nn.GroupNorm(32, 32))
    )
    assert CONV in ops(lowered(model, randn(2, 4, 50, 50), tolerance=2e-4))


def test_a_decoder_block(lowered):
    def rotate(x, angles):
        return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

    def body(m, x, mask):
        x = m.embed(x)
        angles = (torch.arange(x.shape[1])[:, None] * m.rates).repeat(1, 2)
        visible = mask.bool()[:, None, None]
        for _ in range(2):
            q, k, v = (layer(m.norm(x)).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in m.qkv)
            mixed = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, visible, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2)
        return m.norm(x)

    model = Model(
        body,
        embed=nn.Linear(8, 8),
        rates=parameter(2),
        norm=trained(nn.RMSNorm(8)),
        qkv=nn.ModuleList(nn.Linear(8, n) for n in (8, 4, 4)),
    )
    calls = [(randn(2, length, 8), torch.randint(2, (2, length))) for length in (1, 5, 9)]
    report = lowered(model, *calls[1], dynamic=[{1: Dim("n")}] * 2, calls=calls)
    assert report.rule_counts.items() >= {"short-rotary": 2, "cpu-rms-norm": 3, "shared-mask": 1}.items()


def test_long_attention_runs_by_head_with_the_same_nans_and_empty_rows(lowered):
    def body(m, q, k):
        q, k = q.double().float(), k.double().float()  # so that their dtypes are sure
        return F.scaled_dot_product_attention(q, k, k.sin())

    q, k = randn(2, 2, 150, 8), randn(2, 2, 260, 8)
    odd = q.clone()
    odd[0, 0, 3, 0], odd[0, 1, 4, 0], odd[1, 0, 5, 0] = math.nan, math.inf, -math.inf
    assert ops(lowered(Model(body), q, k, calls=[(q, k), (odd, k), (odd, k.abs())]))[LINEAR] == 8


def test_a_shared_mask_hides_what_the_boolean_one_hid(lowered):
    def body(m, x, mask):
        x, visible = m.embed(x), mask > 0
        return torch.stack([F.scaled_dot_product_attention(x * gain, x, x, visible) for gain in (2, 3)])

    x, mask = randn(1, 2, 6, 8), torch.ones(6, 6).tril(-1)  # the first query sees nothing, and none the last key
    poisoned = x.index_fill(2, torch.tensor([5]), math.nan)
    report = lowered(Model(body, embed=nn.Linear(8, 8)), x, mask, calls=[(x, mask), (poisoned, mask), (x, mask * 0)])
    assert report.rule_counts["shared-mask"] == 1


@needs_onednn
def test_timings_are_measured_once_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path))
    program = export(residual_network(), cube())
    first = frostfold.optimize(program, target="cpu").report.kernels
    assert all(choice.microseconds.keys() == {"ATen", "oneDNN"} for choice in first)
    monkeypatch.delattr(tuning, "race")
    assert frostfold.optimize(program, target="cpu").report.kernels == first != []


@pytest.mark.parametrize(
    "widen",
    [
        lambda y: torch.cat([y, y], -1),
        lambda y: F.interpolate(y, scale_factor=2),
        lambda y: F.pad(F.group_norm(y, 1), (1, 1)),
    ],
)
def test_a_single_pixel_does_not_pass_on_channels_last(onednn_wins, widen):
    report = optimized(Model(lambda m, x: widen(m.conv(x).tanh()), conv=nn.Conv2d(4, 4, 4)), cube(), target="cpu")
    assert CONV in ops(report)


def test_a_bias_with_gaps_is_made_dense(lowered):
    model = Model(lambda m, x: F.linear(x, m.w, m.b.expand(8)), w=randn(8, 8), b=randn(1))
    assert ops(lowered(model, randn(3, 8))) == {LINEAR: 1}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_narrower_weight(lowered):
    model = Model(lambda m, x: F.rms_norm(m.linear(x), [8], m.w), linear=nn.Linear(8, 8), w=randn(8).bfloat16())
    assert lowered(model, randn(3, 8)).rule_counts["cpu-rms-norm"] == 1


def test_tokens_reshaped_to_one_image_are_not_taken_for_channels_last(lowered):
    """Fake tensors say that they are. A conv would then pay for a conversion unseen, and hand on the wrong layout."""
    model = Model(
        lambda m, x: m.conv(F.interpolate(x.mT.reshape(1, 4, 3, 3), scale_factor=2, mode="bilinear")), conv=conv()
    )
    report = lowered(model, randn(1, 9, 4))
    assert report.kernels[0].layer.endswith("from channels-first")
    assert ops(report)["contiguous"] == 2
