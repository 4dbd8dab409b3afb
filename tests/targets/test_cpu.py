import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.runtime.onednn import kernels
from frostfold.targets import tuning
from tests.support import Model, batch_norm, conv, cube, export, ops, optimized, parameter, randn, trained

LINEAR, CONV = "mkldnn._linear_pointwise", "mkldnn._convolution_pointwise"


@pytest.fixture
def lowered(onednn_wins):
    return lambda *args, **options: optimized(*args, target="cpu", **options)


def ops_at_load(tmp_path, model, *inputs):
    frostfold.optimize(export(model, *inputs), tmp_path / "out.pt2", target="cpu")
    module = frostfold.load(tmp_path / "out.pt2")
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        module(*inputs)
    return module, [event.name for event in profile.function_events if event.cpu_parent is None]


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


def test_load_packs_weights_and_fuses_clamps(tmp_path, onednn_wins):
    module, called = ops_at_load(tmp_path, residual_network(), cube())
    assert not [op for op in called if "relu" in op or "hardtanh" in op]
    assert "mkldnn::_convolution_pointwise_" in called
    assert all(tensor.dim() == 1 for tensor in module.state_dict().values())


def test_a_nan_weight_is_not_hidden_by_a_clamp(lowered):
    model = residual_network()
    model.first.weight.data[0, 0, 1, 1] = math.nan
    lowered(model, cube())


def test_a_conv_refuses_a_uint8_image(tmp_path, onednn_wins):
    module, _ = ops_at_load(tmp_path, residual_network(), cube())
    with pytest.raises(RuntimeError, match="dtype"):
        module(cube().to(torch.uint8))


def test_aten_stays_where_it_is_faster(lowered, onednn_wins):
    onednn_wins["ATen"] = 1
    assert "cpu-kernel" not in lowered(residual_network(), cube()).rule_counts


def test_aten_stays_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert optimized(residual_network(), cube(), target="cpu").kernels == []


@pytest.mark.parametrize(
    ("kernel", "op"), [("oneDNN packed", "mkldnn::_linear_pointwise"), ("MKL packed", "mkl::_mkl_linear")]
)
def test_a_kernel_that_wins_only_when_packed_is_left_to_load(tmp_path, onednn_wins, kernel, op):
    if kernel == "MKL packed" and not torch.backends.mkl.is_available():
        pytest.skip("this build of torch has no MKL")
    onednn_wins.update({"ATen": 5, kernel: 1})
    assert ops_at_load(tmp_path, Model(lambda m, x: m.linear(x), linear=nn.Linear(8, 6)), randn(2, 3, 8))[1] == [op]
    assert frostfold.inspect(tmp_path / "out.pt2").ops_by_kind == {"linear": 1}


@pytest.mark.skipif(not kernels.has_onednn(torch.bfloat16), reason="this processor has no bf16 kernels")
@pytest.mark.parametrize("sizes", [(8,), (2, 3, 8), (0, 8)])
def test_a_bf16_linear_layer_is_atens_in_the_file_and_packed_at_load(tmp_path, onednn_wins, sizes):
    model, x = Model(lambda m, x: m.linear(x), linear=nn.Linear(8, 4).bfloat16()), randn(sizes).bfloat16()
    assert ops(optimized(model, x, target="cpu")) == {"linear": 1}
    frostfold.optimize(export(model, x), tmp_path / "out.pt2", target="cpu")
    assert ("linear_weight" in frostfold.load(tmp_path / "out.pt2").state_dict()) == (0 in sizes)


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
        angles = (torch.arange(x.shape[1])[:, None] * m.rates).repeat(1, 2)
        visible = mask.bool()[:, None, None]
        for _ in range(2):
            q, k, v = (layer(m.norm(x)).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in m.qkv)
            mixed = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, visible, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2)
        return m.norm(x)

    model = Model(
        body, rates=parameter(2), norm=trained(nn.RMSNorm(8)), qkv=nn.ModuleList(nn.Linear(8, n) for n in (8, 4, 4))
    )
    calls = [(randn(2, length, 8), torch.randint(2, (2, length))) for length in (1, 5, 9)]
    report = lowered(model, *calls[1], dynamic=[{1: Dim("n")}] * 2, calls=calls)
    assert report.rule_counts.items() >= {"short-rotary": 2, "cpu-rms-norm": 3, "shared-mask": 1}.items()


def test_long_attention_runs_by_head(lowered):
    model = Model(lambda m, q, k: F.scaled_dot_product_attention(q, k, k.sin()))
    assert ops(lowered(model, randn(2, 2, 150, 8), randn(2, 2, 260, 8)))[LINEAR] == 8


def test_timings_are_measured_once_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path))
    program = export(residual_network(), cube())
    first = frostfold.optimize(program, target="cpu").report.kernels
    assert all(choice.microseconds.keys() >= {"ATen", "oneDNN", "oneDNN packed"} for choice in first)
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
    optimized(Model(lambda m, x: widen(m.conv(x)), conv=nn.Conv2d(4, 4, 4)), cube(), target="cpu")
