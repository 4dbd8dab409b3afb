"""Values far from the example's, at which a kernel could part from torch unnoticed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.runtime.engine.harness import OnEngine, assert_close
from tests.support import Model, randn


@pytest.mark.parametrize("scale", [1e5, 1e-8])
def test_a_scale_that_fp16_cannot_hold(scale):
    x = (torch.rand(20) * 0.4 + 0.1).half()
    body = (lambda m, x, s: x * s) if scale > 1 else (lambda m, x, s: x * 1e-3 / s)
    OnEngine(Model(body), x, torch.tensor(2.0)).check(x, torch.tensor(scale))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_roots_and_norms_of_special_values(dtype):
    def body(m, x):
        return x**0.5, x**-0.5, x[:, None].norm(dim=1), x.expm1().reciprocal(), F.elu(x).reciprocal()

    x = torch.tensor([-math.inf, -0.0, 0.0, math.inf, math.nan, torch.finfo(dtype).max] * 16, dtype=dtype)
    OnEngine(Model(body), x).check(x)


def test_a_masked_conv_lets_nothing_through_from_the_pixels_that_it_hides():
    layer, x = nn.Conv2d(32, 32, 3, padding=1), randn(1, 32, 24, 24)
    layer.state_dict()["weight"][:, :, :2] = 0
    engine = OnEngine(Model(lambda m, x: m.layer(x), layer=layer), x)
    x[:, :, ::2] *= 1e6
    assert_close(engine.natively(x)[0][:, :, ::2], layer(x).detach()[:, :, ::2])


@pytest.mark.parametrize("count", [0, -3, 2**40, 2**63])
def test_an_integer_input_of_any_size(count):
    model, x = Model(lambda m, x, count: x * count + 1), randn(2, 16)
    engine = OnEngine(model, x, 4, dynamic=[None, Dim.AUTO])
    engine.check(x, 5)
    assert_close(engine(x, count), model(x, count))
