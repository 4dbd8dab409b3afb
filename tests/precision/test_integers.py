"""The integer formats: what they store, and that the engine can read it back."""

import operator

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import frostfold
from frostfold.graph.input_rounding import LONGEST_ROW, input_dtype
from frostfold.graph.quantized import decoded, read_quantized
from frostfold.graph.scratch import Scratch
from frostfold.precision.formats import compensation, formats_for
from frostfold.precision.observers import Clipping, MinMax
from frostfold.serialization.reader import read
from tests.precision.models import error, language, precisions, tokens, words
from tests.support import Model, export, ops, randn

INTEGERS = ["int16", "int8-weights", "int8", "int4-weights"]


def stored_layers(path):
    """For each marked layer of a file: the dtype of its input, and the parts of its weight as the engine finds them."""
    program = read(path)
    marked = [node for node in program.graph.nodes if input_dtype(node)]
    return [(input_dtype(node), read_quantized(node.args[1], program.tensors.keys())) for node in marked]


def form(layer):
    rounded_to, parts = layer
    whole, scales = parts.whole.meta["val"], parts.scales.meta["val"]
    return rounded_to, whole.dtype, scales.dtype, parts.group, parts.has_nibbles


def round_trip(precision, weight):
    (number_format,) = formats_for(precision)
    parts = number_format.encode(operator.call, weight, weight.shape)
    return parts, decoded(operator.call, parts, weight.shape)


@pytest.mark.parametrize(
    ("precision", "wanted"),
    [
        ("int16", (torch.int16, torch.int16, torch.float32, None, False)),
        ("int8-weights", (torch.int16, torch.int8, torch.bfloat16, 64, False)),
        ("int8", (torch.int8, torch.int8, torch.float32, None, False)),
        ("int4-weights", (torch.int16, torch.int8, torch.bfloat16, 32, True)),
    ],
)
def test_the_engine_reads_every_layer_back_even_after_optimizing_again(tmp_path, precision, wanted):
    first, second = tmp_path / "first.pt2", tmp_path / "second.pt2"
    inputs = [(words(),) for _ in range(4)] if precision == "int8" else None
    report = frostfold.optimize(export(language(), words()), first, precision=precision, inputs=inputs).report
    again = frostfold.optimize(first, second).report
    assert again.after.weight_bytes == report.after.weight_bytes
    for path in (first, second):
        up, down, head = stored_layers(path)
        assert form(up) == form(down) == wanted
        assert form(head) == (wanted if precision != "int4-weights" else (*wanted[:3], 64, False))
        assert {str(user.target) for user in head[1].whole.users} > {"aten.embedding.default"}  # they are still tied


@pytest.mark.parametrize("precision", INTEGERS)
def test_odd_layers(tmp_path, precision):
    """A transposed weight, one that three layers share, sizes that do not divide, and convs in other spellings."""

    def body(m, x):
        x = torch.addmm(m.shift, x, m.matrix).tanh()
        x = m.shared(m.shared(m.shared(x).tanh()).tanh()).tanh()
        x = m.same(m.odd(m.narrow(x).tanh()).view(-1, 16, 4))
        x = torch.convolution(x[..., None, None].tanh(), m.filters, None, [2] * 3, [1] * 3, [1] * 3, False, [0] * 3, 2)
        return x.flatten(1)

    layers = {"narrow": nn.Linear(64, 50), "odd": nn.Linear(50, 64), "same": nn.Conv1d(16, 32, 2, padding="same")}
    weights = {"shift": randn(64), "matrix": randn(96, 64) / 8, "filters": randn(8, 16, 3, 3, 3)}
    model, x = Model(body, shared=nn.Linear(64, 64), **layers, **weights), randn(5, 96)
    inputs, output = [(randn(5, 96),) for _ in range(4)], tmp_path / "out.pt2"
    options = {"precision": precision, "inputs": inputs, "max_error": 0.5, "check_graph": True}
    report = frostfold.optimize(export(model, x), output, **options).report
    layers = stored_layers(output)
    assert len(layers) == len(report.precision.layers) == 8
    assert len({parts.whole for _, parts in layers}) == 6
    assert error(torch.export.load(output).module()(x), model(x)) < (0.2 if precision == "int4-weights" else 0.03)


def test_a_table_larger_than_the_room_to_grow_stays_tied_at_any_length():
    model = Model(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(300, 64), head=nn.Linear(64, 300, bias=False))
    model.head.weight = model.table.weight
    program = export(model, words(), dynamic=[{0: Dim("batch"), 1: Dim("length")}])
    result = frostfold.optimize(program, precision="int4-weights", max_growth=0)
    assert result.report.after.weight_bytes == 300 * (64 + 2)
    ids = torch.randint(300, (3, 5))
    assert error(result.program.module()(ids), model(ids)) < 0.02


def test_the_programs_of_an_archive_share_their_encoded_weights(tmp_path):
    model = language()
    programs = {"long": export(model, words()), "short": export(model, words()[:, :1])}
    torch.export.pt2_archive._package.package_pt2(str(tmp_path / "both.pt2"), exported_programs=programs)
    frostfold.optimize(tmp_path / "both.pt2", tmp_path / "out.pt2", precision="int4-weights", weights="external")
    one = frostfold.preview(programs["long"], precision="int4-weights").after.weight_bytes
    assert one < (tmp_path / "out.safetensors").stat().st_size < 1.2 * one


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize(("precision", "bound"), list(zip(INTEGERS, [2e-4, 0.01, 0.01, 0.12], strict=True)))
def test_weights_of_any_size_and_rows_of_zeros(precision, bound, size):
    weight = randn(8, 128)
    weight[1], weight[2, 1:] = 0, 0
    restored = round_trip(precision, weight * size)[1] / size
    assert all(error(restored[row], weight[row]) < bound for row in (0, 2))
    assert not restored[1].any()


def test_no_row_of_int16_is_long_enough_to_overflow():
    lengths = round_trip("int16", torch.stack([torch.ones(70_000), randn(70_000)]))[0].whole.double().norm(dim=1)
    assert 0.99 * LONGEST_ROW < lengths.min() <= lengths.max() <= LONGEST_ROW


@pytest.mark.parametrize("precision", INTEGERS)
def test_a_weight_that_is_not_finite_stays(precision):
    model = Model(lambda m, x: (m.good(x.sin()), m.bad(x)), good=nn.Linear(64, 8), bad=nn.Linear(64, 8))
    model.bad.weight.data[0, 0] = torch.inf
    report = frostfold.preview(export(model, tokens()), precision=precision, inputs=[(tokens(),)] * 2)
    assert precisions(report) == {"good": precision, "bad": "fp32"}
    assert "not finite" in report.refusals[0].detail


def test_int4_is_closer_than_scaling_each_group_by_its_largest_weight():
    weight = randn(64, 256)
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, True)) / -8
    plain = ((groups / scales).round().clamp(max=7) * scales).view_as(weight)
    assert error(round_trip("int4-weights", weight)[1], weight) < 0.98 * error(plain, weight)


def test_a_norm_keeps_its_gain_where_weights_are_stored_in_groups():
    """Folded in, the small gain would leave the loud channel's weights no levels."""
    model = Model(lambda m, x: m.linear(m.norm(x)), norm=nn.RMSNorm(64), linear=nn.Linear(64, 64, bias=False))
    model.norm.weight.data[3] = 0.01
    x = tokens()
    x[..., 3] *= 100
    result = frostfold.optimize(export(model, x), precision="int4-weights")
    assert error(result.program.module()(x), model(x)) < 0.12


@pytest.mark.parametrize("widest", [8192, 160])
def test_inputs_let_int4_make_up_for_its_rounding(monkeypatch, widest):
    monkeypatch.setattr(compensation, "_WIDEST", widest)
    mixing, model = randn(16, 320), Model(lambda m, x: m.linear(x), linear=nn.Linear(320, 32))
    x, *inputs = (randn(64, 16) @ mixing + randn(64, 320) / 4 for _ in range(9))
    program = export(model, x)
    plain, fitted = (frostfold.optimize(program, precision="int4-weights", inputs=each) for each in (None, inputs))
    assert [layer.scheme for layer in fitted.report.precision.layers] == ["compensated"]
    assert error(fitted.program.module()(x), model(x)) < 0.6 * error(plain.program.module()(x), model(x))


def test_inputs_keep_the_most_sensitive_layer_out_of_int4():
    model = Model(
        lambda m, x: m.loud(x) + m.quiet(x.sin()).tanh().sum(-1, True) / 1000,
        loud=nn.Linear(64, 16),
        quiet=nn.Linear(64, 256),
    )
    report = frostfold.preview(export(model, tokens()), precision="int4-weights", inputs=[(tokens(),)] * 4)
    assert precisions(report) == {"loud": "int8-weights", "quiet": "int4-weights"}


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_outliers_are_smoothed_into_the_norm(lowered, norm):
    def make():
        x = tokens()
        x[..., 3] *= 60
        return x

    model = Model(lambda m, x: m.linear(m.norm(x)), norm=norm(64), linear=nn.Linear(64, 64))
    model.linear.weight[:, 3] /= 60
    report, _, loaded = lowered(model, make, "int8")
    assert "smoothed" in report.precision.layers[0].scheme
    assert ops(report)["mul"] == 1  # which decodes the weight
    assert error(loaded(x := make()), model(x)) < 0.015


@pytest.mark.parametrize(
    ("kernel", "scheme"), [(1, "per token, rotated"), (3, "per token, rotated"), (5, "per image, rotated")]
)
def test_outliers_that_wander_between_channels_are_rotated_away(lowered, tmp_path, kernel, scheme):
    def make():
        return randn(2, 64, 48) + 40 * F.one_hot(torch.randint(64, (2, 48)), 64).mT

    model = Model(lambda m, x: m.conv(x), conv=nn.Conv1d(64, 16, kernel))
    report, stock, loaded = lowered(model, make, "int8")
    assert report.precision.layers[0].scheme == scheme
    assert stored_layers(tmp_path / "out.pt2")[0][1].rotation is not None
    assert max(error(module(x := make()), model(x)) for module in (stock, loaded)) < 0.012


def test_a_quiet_passage_keeps_its_precision_in_a_short_conv(lowered, tmp_path):
    def make(length=40):
        return randn(2, 16, length) * torch.logspace(0, -4, length)

    model, x = Model(lambda m, x: m.conv(x), conv=nn.Conv1d(16, 8, 3, stride=2, padding=1, bias=False)), make(31)
    _, stock, loaded = lowered(model, make, "int16", dynamic=[{2: Dim.DYNAMIC}])
    assert stored_layers(tmp_path / "out.pt2")[0][1].whole.meta["val"].shape == (8, 48)
    for module in (stock, loaded):
        assert error(module(x)[..., 10:], model(x)[..., 10:]) < 0.0005


def test_a_conv_with_a_huge_window_keeps_its_input_in_fp32(tmp_path):
    model = Model(
        lambda m, x: m.wide(m.usual(x).tanh()), usual=nn.Conv1d(8, 512, 9), wide=nn.Conv1d(512, 8, 72, groups=8)
    )
    report = frostfold.optimize(export(model, randn(1, 8, 90)), tmp_path / "out.pt2", precision="int16").report
    assert precisions(report) == {"usual": "int16", "wide": "int16"}
    assert [parts.whole.meta["val"].shape for _, parts in stored_layers(tmp_path / "out.pt2")] == [(512, 8, 9)]


def test_int8_is_exact_on_the_mean_input():
    model, x = Model(lambda m, x: m.linear(x), linear=nn.Linear(64, 64, bias=False)), randn(1, 64)
    result = frostfold.optimize(export(model, x), precision="int8", inputs=[(x,)] * 2, verify=False)
    assert error(result.program.module()(x), model(x)) < 1e-5


def test_clipping_leaves_a_rare_extreme_out_of_the_reach():
    rows = randn(200, 8)
    rows[0, 0] = 60
    whole, clipped = MinMax(Scratch()), Clipping(Scratch())
    for observer in (whole, clipped):
        observer.record(rows)
    assert clipped.reach(torch.zeros(8))[0] < 6 < whole.reach(torch.zeros(8))[0] == clipped.high[0]
