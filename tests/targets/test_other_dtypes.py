"""An input of another dtype than the example's gets what the export gives it, or raises where the export raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostfold
from tests.support import Model, assert_close, conv, export, randn

DTYPES = (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64)


def rotate(m, x):
    return x * m.w.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * m.w.sin()


def attend_twice(m, x):
    visible = x[0, 0, :, :4] > 1
    return F.scaled_dot_product_attention(x, x, x, visible) + F.scaled_dot_product_attention(x * 2, x, x, visible)


LAYERS = {
    "conv": lambda m, x: m.conv(x),
    "scaled conv": lambda m, x: m.conv(x / 255),
    "linear": lambda m, x: m.linear(x),
    "linear after a view": lambda m, x: m.linear(x.transpose(1, 2)),
    "residual": lambda m, x: x + m.linear(x * m.w),
    "linear after a norm": lambda m, x: m.linear(F.layer_norm(x, [8])),
}
OTHERS = {"rms norm": lambda m, x: F.rms_norm(x, [8], eps=1e-5), "rotary": rotate, "shared mask": attend_twice}


def assert_same_for_each_dtype(program, result, x, tolerance=None):
    reference, candidate = program.module(), result.program.module()
    for dtype in DTYPES:
        try:
            expected = reference(x.to(dtype))
        except RuntimeError:
            with pytest.raises(RuntimeError):
                candidate(x.to(dtype))
        else:
            assert_close(candidate(x.to(dtype)), expected, tolerance)


def exported(body):
    x = torch.rand(1, 4, 4, 8) * 4
    return export(Model(body, conv=conv(), linear=nn.Linear(8, 8), w=randn(8)), x), x


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_the_cpu_target(onednn_wins, name):
    program, x = exported((LAYERS | OTHERS)[name])
    result = frostfold.optimize(program, target="cpu", verify=False)
    assert ("cpu-kernel" in result.report.rule_counts) == (name in LAYERS)
    assert_same_for_each_dtype(program, result, x, tolerance=2e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_lower_precision(name):
    program, x = exported(LAYERS[name])
    result = frostfold.optimize(program, precision="bf16", verify=False)
    assert result.report.rule_counts["precision"] == 1
    assert_same_for_each_dtype(program, result, x, tolerance=0.03)


def test_long_attention(onednn_wins):
    x = randn(1, 1, 200, 8)
    program = export(Model(lambda m, x: F.scaled_dot_product_attention(x, x, x)), x)
    assert_same_for_each_dtype(program, frostfold.optimize(program, target="cpu", verify=False), x)


def test_one_check_serves_a_whole_residual_stream(onednn_wins):
    def body(m, x):
        for layer in m.layers:
            x = x + layer(F.layer_norm(x, [8]))
        return x

    program = export(Model(body, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(3))), randn(2, 8))
    assert frostfold.preview(program, target="cpu").after.ops_by_kind["_assert_tensor_metadata"] == 1
