"""Programs that arrive quantized by torchao."""

from itertools import product

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import frostfold
from frostfold.common.options import Options
from frostfold.graph.input_rounding import LAYERS, input_grid
from frostfold.graph.quantized import read_quantized
from frostfold.serialization.sources import open_source
from tests.support import Model, assert_close, export, ops, optimized, randn

pt2e, torchao, aten = torch.ops.quantized_decomposed, torch.ops.torchao, torch.ops.aten
GROUPS, ASYMMETRIC = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
#: With whether the weight then has nibbles, its group, and whether it has zeros.
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(), (False, None, False)),
    "int8 in groups": (ao.Int8WeightOnlyConfig(granularity=GROUPS), (False, 32, False)),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS), (True, 32, False)),
    "int4 by row": (ao.IntxWeightOnlyConfig(torch.int4), (True, 64, False)),
    "int4 with zeros": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS, mapping_type=ASYMMETRIC), (True, 32, True)),
    "dynamic int8": (ao.Int8DynamicActivationInt8WeightConfig(), (False, None, False)),
    "dynamic int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), (True, 32, False)),
}


def adopted(model, x, folder, grid=None, **options):
    """The form of each layer's weight in the written file, which has passed verification and needs only ATen."""
    report = frostfold.optimize(export(model, x, **options), folder / "out.pt2").report
    assert not report.warnings
    program = open_source(folder / "out.pt2", Options())
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert report.after.weight_bytes <= report.before.weight_bytes * 1.1
    layers = [node for node in program.graph.nodes if node.target in LAYERS]
    assert (set(map(input_grid, layers)), program.provenance.format) == ({grid}, 2 if grid else 1)
    found = (read_quantized(layer.args[1], program.tensors) for layer in layers)
    return [(parts.has_nibbles, parts.group, parts.zeros is not None) for parts in found]


@pytest.mark.parametrize(("name", "dtype"), [*product(CONFIGS, [torch.float32]), ("int8", torch.bfloat16)])
def test_a_linear_layer_takes_the_engines_form(tmp_path, name, dtype):
    (config, form), layers = CONFIGS[name], nn.Sequential(nn.Linear(64, 40)).to(dtype)
    ao.quantize_(layers, config)
    model, x = Model(lambda m, x: m.layers(x), layers=layers), randn(3, 64).to(dtype)
    assert adopted(model, x, tmp_path, grid=1 if "dynamic" in name else None, dynamic=[{0: Dim.AUTO}]) == [form]
    x = randn(5, 64).to(dtype)
    assert_close(frostfold.load(tmp_path / "out.pt2")(x), model(x), 0.01 if "dynamic" in name else None)


def test_a_product_with_packed_nibbles(tmp_path):
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (128, 64), dtype=torch.int32), 1)
    factors = torch.stack([torch.rand(2, 128) + 0.5, randn(2, 128)], 2)
    model = Model(lambda m, x: aten._weight_int4pack_mm_for_cpu(x, m.packed, 32, m.f).add_(1), packed=packed, f=factors)
    assert adopted(model, randn(3, 64), tmp_path) == [(True, 32, True)]


@pytest.mark.parametrize("is_shifted", [False, True])
def test_both_spellings_of_an_integer_product(tmp_path, is_shifted):
    def body(m, x):
        levels = torchao.quantize_affine(x, [1, 64], m.scale, m.zero, torch.int8)
        if not is_shifted:
            return torch._int_mm(levels, m.whole).float()
        shifted = (levels.int() + 128).to(torch.uint8)
        return (torch._int_mm(shifted, m.whole) - m.whole.sum(0, True, dtype=torch.int32) * 128).float()

    whole, zero = torch.randint(-9, 9, (64, 16), dtype=torch.int8), torch.zeros(3, dtype=torch.int8)
    model = Model(body, whole=whole, scale=torch.full((3,), 0.1), zero=zero)
    assert adopted(model, randn(3, 64), tmp_path, grid=1) == [(False, None, False)]


@pytest.mark.parametrize(
    ("high", "zero", "form", "decomposed"),
    [(255, 128, (False, None, False), True), (15, 8, (True, 128, False), False), (255, 3, (False, 128, True), False)],
)
def test_pt2e_with_unsigned_weights(tmp_path, high, zero, form, decomposed):
    def body(m, x):
        settings = (0.02, 120, 0, 255, torch.uint8)
        x = pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *settings), *settings)
        return F.linear(x, pt2e.dequantize_per_tensor(m.whole, 0.1, zero, 0, high, torch.uint8), m.bias)

    model = Model(body, whole=torch.randint(high + 1, (32, 128), dtype=torch.uint8), bias=randn(32))
    assert adopted(model, randn(3, 128), tmp_path, grid=0.02, decomposed=decomposed) == [form]
    x = randn(3, 128) * 2
    assert_close(frostfold.load(tmp_path / "out.pt2")(x), model(x))


def test_a_pt2e_conv(tmp_path):
    def body(m, x):
        weight = pt2e.dequantize_per_channel(m.whole, m.scales, m.zeros, 0, -128, 127, torch.int8)
        return F.conv2d(with_fixed_grid(m, x), weight, stride=2, padding=1)

    whole = torch.randint(-128, 128, (8, 4, 3, 3), dtype=torch.int8)
    model = Model(body, whole=whole, scales=torch.rand(8), zeros=torch.zeros(8, dtype=torch.int64))
    assert adopted(model, randn(2, 4, 5, 5), tmp_path, grid=0.013) == [(False, None, False)]
    x = randn(2, 4, 5, 5)
    assert_close(frostfold.load(tmp_path / "out.pt2")(x), model(x))


def test_only_the_rows_that_are_looked_up_are_decoded():
    table = nn.Sequential(nn.Embedding(50, 64))
    ao.quantize_(table, CONFIGS["int4 with zeros"][0], lambda module, _: isinstance(module, nn.Embedding))
    ids = torch.tensor([[3, 49, 0]])
    program = frostfold.optimize(export(Model(lambda m, ids: m.table(ids), table=table), ids), exact=True).program
    values = [node.meta["val"] for node in program.graph.nodes if node.op == "call_function"]
    assert max(value.numel() for value in values if value is not None) == 3 * 64
    assert torch.equal(program.module()(ids), table(ids))


def with_torchao(mapping, block):
    def body(m, x):
        scale, zero = torchao.choose_qparams_affine(x, mapping, block, torch.int8, None, None, 1e-9, None, torch.int8)
        levels = torchao.quantize_affine(x, block, scale, zero, torch.int8)
        return torchao.dequantize_affine(levels, block, scale, zero, torch.int8), levels, scale * 2, zero * 2

    return body


def with_pt2e(m, x):
    settings = (*pt2e.choose_qparams.tensor(x, 0, 255, 2**-12, torch.uint8), 0, 255, torch.uint8)
    return pt2e.dequantize_per_tensor.tensor(pt2e.quantize_per_tensor.tensor(x, *settings), *settings)


def with_fixed_grid(m, x):
    settings = (0.013, 7, -128, 127, torch.int8)
    return pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *settings), *settings)


@pytest.mark.parametrize(
    "body", [with_torchao("SYMMETRIC", [1, 16]), with_torchao("ASYMMETRIC", [1, 8]), with_pt2e, with_fixed_grid]
)
def test_quantized_activations_keep_every_bit(body):
    odd = randn(4, 16) * torch.tensor([[0.0], [1e-20], [1e20], [1.0]])
    if body is not with_pt2e:  # which raises
        odd[3, 2], odd[2, 9] = torch.nan, torch.inf
    calls = [(randn(4, 16),), (randn(4, 16).abs(),), (odd,)]
    report = optimized(Model(body), *calls[0], calls=calls, exact=True, tolerance=0)
    assert "round" in ops(report)
    assert not any("quant" in op or "qparams" in op for op in ops(report))
