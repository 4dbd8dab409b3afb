import torch
from torch import nn
from torch.nn import functional as F

from frostfold.precision.costs import Processor
from tests.support import Model, batch_norm, randn, trained

WITH_VNNI, AVX2, ARM = Processor(16, 2, 4, 2), Processor(8, 2, 2, 1), Processor(4, 1, 1, 1)


def error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return ((actual - expected).norm() / expected.norm()).item()


def precisions(report):
    return {layer.module: layer.precision for layer in report.precision.layers}


def mlp():
    return Model(
        lambda m, x: x + m.down(F.gelu(m.up(m.norm(x)))),
        norm=trained(nn.LayerNorm(64)),
        up=nn.Linear(64, 128),
        down=nn.Linear(128, 64),
    )


def tokens():
    return randn(2, 12, 64)


def resnet():
    def body(m, x):
        x = F.max_pool2d(m.norm(m.stem(x)).relu(), 2)
        return m.head((m.second(F.relu6(m.first(x))) + x).relu().mean((2, 3)))

    convs = {"stem": nn.Conv2d(3, 16, 3, padding=1), "first": nn.Conv2d(16, 16, 3, padding=1, groups=4)}
    return Model(body, norm=batch_norm(16), second=nn.Conv2d(16, 16, 1), head=nn.Linear(16, 10), **convs)


def images():
    return randn(2, 3, 12, 12)


def speech():
    convs = {"first": nn.Conv1d(2, 16, 5, stride=2), "second": nn.Conv1d(16, 16, 3, padding=2, dilation=2, groups=16)}
    return Model(lambda m, x: m.second(F.silu(m.first(x))), **convs)


def sounds():
    return randn(2, 2, 40)


def language():
    model = Model(
        lambda m, ids: m.head(m.block(m.table(ids))), table=nn.Embedding(300, 64), block=mlp(), head=nn.Linear(64, 300)
    )
    model.head.weight = model.table.weight
    return model


def words():
    return torch.randint(300, (2, 12))


KINDS = {"mlp": (mlp, tokens), "resnet": (resnet, images), "speech": (speech, sounds), "language": (language, words)}
