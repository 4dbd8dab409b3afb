"""Small models that the engine takes whole."""

from torch import nn

from tests.support import Model, conv


def perceptron(width=16):
    return Model(lambda m, x: m.down(m.up(x).relu()) + x, up=nn.Linear(width, 24), down=nn.Linear(24, width))


def convolutional():
    return Model(lambda m, x: m.conv(x).relu() + x, conv=conv())
