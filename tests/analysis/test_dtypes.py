"""Torch does not check the dtypes of inputs, so an input of any dtype must get what the export gives it."""

import pytest
import torch
import torch.nn.functional as F

import frostfold
from tests.support import Model, assert_close, batch_norm, conv, cube, export, ops, optimized, randn


def test_type_as_may_return_the_input_itself():
    model = Model(lambda m, x: x.type_as(m.w) * 2, w=randn(1))
    optimized(model, randn(3).double(), calls=[(randn(3),)], target="cpu")


def causal(x):
    return (x @ x.mT).masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ x


FLOATS = [torch.float64, torch.float16, torch.uint8, torch.int64]
BODIES = {
    "scaled image": lambda m, x: m.conv(x / 255),
    "normalized image": lambda m, x: m.conv((x / 255 - m.k[:, None, None]) * 3),
    "scaled branches": lambda m, x: m.conv(x * 0.5) + m.other(x * 0.25),
    "product with a weight": lambda m, x: (x + 1) * m.k,
    "sigmoid of a temporary": lambda m, x: (x + 1).sigmoid(),
    "silu": lambda m, x: x * x.sigmoid(),
    "hard swish that overflows uint8": lambda m, x: (y := x * 40) * F.relu6(y + 3) / 6,
    "rms norm": lambda m, x: x * (x.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt() * m.k,
    "layer norm": lambda m, x: F.layer_norm(x, [4]) * m.k + m.k,
    "batch norm": lambda m, x: m.conv(m.norm(x).relu()),
    "attention": lambda m, x: causal(x),
    "attention mask": lambda m, x: ((y := m.k * torch.ones(2, 4, 4, 1)) @ y.mT + x).softmax(-1) @ y,
    "in place on a copy": lambda m, x: x.clone().mul_(m.k) + x,
    "in place on a shared value": lambda m, x: x.sin().mul_(m.k) + x.sin(),
}


def assert_same_for_each_dtype(model, example, dtypes, target):
    program = export(model, example)
    result = frostfold.optimize(program, target=target, verify=False)
    for dtype in dtypes:
        try:
            expected = program.module()(example.to(dtype))
        except RuntimeError:
            with pytest.raises(RuntimeError):
                result.program.module()(example.to(dtype))
        else:
            assert_close(result.program.module()(example.to(dtype)), expected, 1e-2 if dtype.itemsize == 2 else 1e-4)
    return result.report


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("body", BODIES)
def test_an_input_of_another_dtype_than_a_float_example(body, target, onednn_wins):
    model = Model(BODIES[body], conv=conv(padding=0), other=conv(padding=0), norm=batch_norm(), k=randn(4))
    assert_same_for_each_dtype(model, (cube() * 2).abs(), FLOATS, target)


def test_autocast_still_casts_an_input_that_is_wider_than_the_example():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.conv(x * 2)

    report = assert_same_for_each_dtype(Model(body, conv=conv()), cube().bfloat16(), [torch.float32], "portable")
    assert report.rule_counts["inline-region"] == 1


def test_narrower_ids_are_still_widened_by_a_constant():
    model = Model(lambda m, ids: (ids - 1) * m.large % 97, large=torch.tensor([2**33 + 1, 2**40 + 7]))
    assert_same_for_each_dtype(model, torch.tensor([12, 100]), [torch.int32, torch.uint8], "cpu")


def test_only_the_ops_that_may_convert_an_image_stay():
    model = Model(BODIES["normalized image"], conv=conv(padding=0), k=randn(4))
    report = optimized(model, cube())
    assert ops(report) == {"div": 1, "sub": 1, "conv2d": 1}
    assert "x.float()" in report.refusals[0].cure
    model = Model(lambda m, x: BODIES["normalized image"](m, x.float()), conv=conv(padding=0), k=randn(4))
    assert ops(optimized(model, cube())) == {"conv2d": 1}
