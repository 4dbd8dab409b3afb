"""Operands that the CPU kernels would misread."""

import pytest
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import (
    Model,
    optimized,
    randn,
)

LENGTH, BATCH = [{1: Dim.DYNAMIC}], [{0: Dim("batch", min=1)}]


def linear(body, **members):
    return Model(body, a=nn.Linear(8, 8), **members)


def test_mkl_with_fewer_rows_than_recorded(onednn_wins):
    onednn_wins.update({"ATen": 5.0, "MKL packed": 1.0})
    model = linear(lambda m, x: m.a(x[:, -2:]))
    optimized(model, randn(2, 5, 8), dynamic=LENGTH, calls=[(randn(2, 1, 8),)], target="cpu")


def test_bias_with_gaps_in_a_kernel_chosen_at_load(onednn_wins):
    onednn_wins.update({"ATen": 5.0, "oneDNN packed": 1.0})
    model = Model(lambda m, x: F.linear(x, m.w, m.b.expand(8)), w=randn(8, 8), b=randn(1))
    optimized(model, randn(3, 8), target="cpu")


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_narrower_weight():
    model = Model(lambda m, x: F.rms_norm(x, [8], m.w), w=randn(8).bfloat16())
    optimized(model, randn(3, 8), target="cpu")
