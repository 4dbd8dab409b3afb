"""Layers with quantized weights and rounded inputs, against the same rounding in torch."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from frostfold.graph.input_rounding import LAYERS, LONGEST_ROW, mark_input, rounded_input
from frostfold.graph.quantized import Quantized, as_nibbles, decoded, hadamard
from frostfold.runtime.engine.lowering import convolutions
from frostfold.runtime.engine.native.machine import ISA_VARIABLE, this_machine
from tests.runtime.engine.harness import OnEngine, assert_close
from tests.support import Model, randn


class Layer(nn.Module):
    """A linear layer or a conv with random integers for a weight."""

    def __init__(self, sizes, bits=8, group=None, rotation=1, has_zeros=False, **geometry):
        super().__init__()
        self.sizes, self.bits, self.group, self.width, self.geometry = sizes, bits, group, rotation, geometry
        top = min(2 ** (bits - 1), int(LONGEST_ROW / math.sqrt(math.prod(sizes[1:]))))
        whole = torch.randint(-top, top, sizes, dtype=torch.int16 if bits == 16 else torch.int8)
        factors = (sizes[0], sizes[1] // group, 1) if group else (sizes[0], *(1 for _ in sizes[1:]))
        scales = torch.randn(factors) / top
        self.register_buffer("whole", as_nibbles(operator.call, whole) if bits == 4 else whole)
        self.register_buffer("scales", scales.half() if group and this_machine().converts_fp16 else scales)
        self.register_buffer("zeros", torch.randn(factors) if has_zeros else None)
        self.register_buffer("rotation", hadamard(rotation) if rotation > 1 else None)
        self.register_buffer("bias", torch.randn(sizes[0]))
        self.rounds_to = None

    def forward(self, x):
        parts = Quantized(self.whole, self.scales, self.bits == 4, self.group, self.zeros, self.rotation)
        if self.rounds_to:
            x = rounded_input(x, self.rounds_to, self.sizes[2:], self.width)
        op = (F.linear, F.conv1d, F.conv2d, F.conv3d)[len(self.sizes) - 2]
        return op(x, decoded(operator.call, parts, self.sizes), self.bias, **self.geometry)


def on_engine(layer, x, input_dtype, *, around=lambda layer, x: layer(x).relu(), **options):
    """Its model rounds its input as the engine has chosen to."""

    def mark(program):
        for node in program.graph.nodes:
            if input_dtype and node.target in LAYERS:
                mark_input(node, input_dtype)

    engine = OnEngine(Model(lambda m, x: around(m.layer, x), layer=layer), x, edit=mark, **options)
    assert not engine.left, engine.engine.reasons
    steps = [step for region in engine.regions for step in region.lowered.schedule.steps]
    for levels in (step.kernel.output for step in steps if step.kernel.label == "quantize"):
        engine.model.layer.rounds_to = torch.int8 if levels.dtype == torch.uint8 else torch.int16
    return engine


def check(engine, x):
    """A value at a tie may round either way, so all but a few results must agree closely."""
    (actual,), expected = engine.natively(x), engine.model(x)
    assert_close(actual, expected, 1e-2 if engine.model.layer.rounds_to == torch.int8 else 2e-4)
    assert (actual - expected).abs().median() <= 2e-5 * expected.abs().max()


def rounds(engine):
    return bool(engine.kernels["quantize"])


@pytest.mark.parametrize("bits", [8, 16])
def test_linear(chance, bits):
    rotation = chance.choice([1, 16, 32, 64]) if bits == 8 else 1
    inputs = max(rotation, 4) * chance.choice([chance.randint(1, 9), 3300 // max(rotation, 4)])
    layer = Layer((chance.randint(1, 150), inputs), bits, rotation=rotation)
    x, dynamic = randn(2, chance.choice([3, 40]), inputs), [{0: Dim("batch"), 1: Dim("length")}]
    engine = on_engine(layer, x, torch.int8 if bits == 8 else torch.int16, dynamic=dynamic, guarded=chance.guarded)
    assert rounds(engine) == this_machine().has_int16_products
    for other in (x, x.relu(), -x.abs(), randn(1, 1, inputs) * 1e-25, randn(1, 7, inputs) * 1e12, x * 0):
        check(engine, other)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("input_dtype", [None, torch.int16])
def test_groups(chance, bits, input_dtype):
    group, has_zeros = chance.choice([8, 32, 40, 64]), not input_dtype and chance.random() < 0.5
    layer = Layer((chance.randint(1, 150), group * chance.choice([2, 5, 51])), bits, group, has_zeros=has_zeros)
    x = randn(3, layer.sizes[1])
    engine = on_engine(layer, x, input_dtype, dynamic=[{0: Dim("rows")}], guarded=chance.guarded)
    assert rounds(engine) == bool(input_dtype and this_machine().has_int16_products)
    for rows in (1, chance.randint(2, 6), chance.randint(7, 150)):
        check(engine, randn(rows, layer.sizes[1]))


@pytest.mark.parametrize("bits", [8, 16])
def test_conv(chance, bits, monkeypatch):
    monkeypatch.setattr(convolutions, "_TRANSFORM_COST", 1e9)
    count, groups = chance.randint(1, 3), chance.choice([1, 1, 2])
    rotation = chance.choice([1, 16]) if bits == 8 else 1
    channels, kernel = max(rotation, 4) * chance.randint(1, 5), [chance.choice([1, 2, 3])] * count
    geometry = {"stride": chance.randint(1, 2), "padding": chance.randint(0, kernel[0] // 2), "groups": groups}
    layer = Layer((groups * chance.randint(4, 40), channels, *kernel), bits, rotation=rotation, **geometry)
    x = randn(2, channels * groups, *(chance.randint(3, 9) for _ in kernel))
    x[0] *= 100
    engine = on_engine(layer, x, torch.int8 if bits == 8 else torch.int16, guarded=chance.guarded)
    assert rounds(engine) == this_machine().has_int16_products
    check(engine, x)


@pytest.mark.parametrize(
    ("sizes", "options", "kernel"),
    [
        ((24, 1, 3, 3), {"groups": 24}, "depthwise"),
        ((16, 3, 3, 3), {"stride": 2}, "product"),
        ((64, 64, 3, 3), {"rotation": 32, "padding": 1}, "winograd"),
    ],
)
def test_a_conv_that_gains_nothing_from_integers_runs_in_fp32(sizes, options, kernel, monkeypatch):
    monkeypatch.setattr(convolutions, "_TRANSFORM_COST", 0)
    x = randn(1, sizes[1] * options.get("groups", 1), 32, 32)
    engine = on_engine(Layer(sizes, **options), x, torch.int16)
    assert engine.kernels[kernel] and not rounds(engine)
    check(engine, x)


@pytest.mark.parametrize("isa", ["", "avx-vnni"])
def test_elementwise_work_before_a_layer_joins_its_rounding(isa, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    x = randn(9, 64)
    engine = on_engine(Layer((20, 64), rotation=64), x, torch.int8, around=lambda f, x: f(x.tanh() * x))
    assert not (rounds(engine) and engine.kernels["elementwise"])
    check(engine, x)


def test_no_sum_of_int16_overflows():
    layer = Layer((2, 2048), 16)
    layer.whole.copy_(torch.tensor([[1], [-1]]) * int(LONGEST_ROW / math.sqrt(2048)))
    for scale in (1e-30, 1.0, 1e15):
        x = torch.full((1, 2048), scale)
        layer.bias.zero_()
        check(on_engine(layer, x, torch.int16, around=operator.call), x)


@pytest.mark.parametrize("spoil", [lambda layer: layer.whole.fill_(30_000), lambda layer: layer.rotation.mul_(2)])
def test_a_weight_that_breaks_the_kernels_assumptions_is_left_to_torch(spoil):
    layer, x = Layer((8, 64), 16, rotation=16), torch.ones(3, 64)
    spoil(layer)
    engine = on_engine(layer, x, torch.int16, around=operator.call)
    assert_close(engine(x), layer(x))


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize("sizes", [(8, 32), (8, 32, 2)])
def test_values_that_cannot_be_rounded_give_torchs_result(odd, dtype, sizes):
    layer, x = Layer(sizes, 8, rotation=16), randn(2, 32, 32)
    engine = on_engine(layer, x, dtype, around=operator.call)
    x[1, 5, 7] = x[1, 6, 6] = x[1, 5, 6] = odd
    assert_close(engine(x), layer(x))


def test_bf16_layers(chance):
    model = nn.Sequential(nn.Conv2d(6, 20, 2), nn.Flatten(2), nn.Linear(64, chance.randint(1, 90))).bfloat16()
    x = randn(2, 6, 9, 9).bfloat16()
    engine = OnEngine(model, x, guarded=chance.guarded)
    assert not engine.left
    engine.check(x)
