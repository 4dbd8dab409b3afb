import torch

from tests.support import (
    Model,
    randn,
)


def test_signed_zeros(check):
    check(
        Model(lambda m, x: (x.abs() / m.plus, x.abs() / m.minus), plus=torch.zeros(3), minus=-torch.zeros(3)), randn(3)
    )


def test_same_bits_in_another_dtype(check):
    model = Model(
        lambda m, x: (x[m.ints] + m.floats, m.ints + x.long()),
        ints=torch.zeros(3, dtype=torch.int32),
        floats=torch.zeros(3),
    )
    check(model, randn(3))
