"""A loaded program holds its weights once, in the engine's form, and still gives and takes them as a module does."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.runtime.models import perceptron
from tests.support import Model, assert_close, batch_norm, randn


def with_every_kind_of_weight():
    def body(m, ids):
        image = m.norm(m.table(ids)).movedim(-1, 1)
        image = m.up(m.depthwise(m.batch_norm(m.conv(image)).relu()))
        return F.linear(m.layer(image.mean((2, 3))) * m.gain.sin(), m.table.weight) + m.calls.add_(1)

    return Model(
        body,
        table=nn.Embedding(21, 32),
        norm=nn.LayerNorm(32),
        conv=nn.Conv2d(32, 32, 3, padding=1),
        batch_norm=batch_norm(32),
        depthwise=nn.Conv2d(32, 32, 3, groups=32),
        up=nn.ConvTranspose2d(32, 6, 2, 2),
        layer=nn.Linear(6, 32),
        gain=randn(32),
        calls=torch.zeros(()),
    )


def test_a_whole_state_dict_is_given_and_taken(load, launches):
    """At first 16 bits hold each weight, and then they do not."""
    first, second = with_every_kind_of_weight().bfloat16().float(), with_every_kind_of_weight()
    ids = torch.randint(21, (2, 12, 12))
    module = load(first, ids)

    def assert_is(model):
        torch.testing.assert_close(dict(module.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
        launches.clear()
        assert_close(module(ids), model(ids))
        assert launches

    assert_is(first)
    for model in (second, first):
        module.load_state_dict(model.state_dict())
        assert_is(model)


def test_a_state_dict_shares_no_memory_with_the_kernels(load):
    model, other, x = perceptron(), perceptron(), randn(4, 16)
    module, expected = load(model, x), other(x)
    for weight in module.state_dict().values():
        weight.zero_()
    assert_close(module(x), model(x))
    module.load_state_dict(other.state_dict())
    for weight in other.state_dict().values():
        weight.zero_()
    assert_close(module(x), expected)


def test_a_state_dict_that_does_not_fit_changes_nothing(load):
    model, x = perceptron(), randn(4, 16)
    module = load(model, x)
    with pytest.raises(RuntimeError, match=r"down\.bias' must be a tensor of shape \[16\]"):
        module.load_state_dict(perceptron().state_dict() | {"down.bias": randn(17)})
    assert_close(module(x), model(x))


def test_a_weight_that_becomes_infinite_gives_what_torch_gives(load):
    model, x = Model(lambda m, x: m.conv(x), conv=nn.Conv2d(32, 32, 3, padding=1)), randn(2, 32, 12, 12)
    module = load(model, x)
    model.state_dict()["conv.weight"][3, 0, 0, 0] = math.inf
    module.load_state_dict(model.state_dict())
    assert_close(module(x), model(x))


def test_what_happens_to_the_file_does_not_reach_a_loaded_program(load, launches, tmp_path):
    model, ids = with_every_kind_of_weight(), torch.randint(21, (2, 12, 12))
    module, path = load(model, ids), tmp_path / "model.pt2"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(module(ids), model(ids))
    path.write_bytes(b"")
    assert_close(module(ids), model(ids))
    assert launches
    torch.testing.assert_close(dict(module.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


def bytes_held_by(module):
    """In all tensors that can be reached from it, other than through a class or a Python module."""
    storages, seen, waiting = {}, set(), [module]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, (type, type(gc))) or (type(item) is dict and "__spec__" in item):
            continue
        seen.add(id(item))
        if type(item) in (torch.Tensor, nn.Parameter) and item.is_cpu:
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        waiting += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize(("values", "bytes_each"), [(torch.float32, 4), (torch.bfloat16, 2)])
def test_weights_are_held_once_and_as_narrow_as_their_values(load, launches, values, bytes_each):
    def body(m, ids):  # the sine is torch's, so two regions share the layer
        return F.linear(m.layer(m.layer(m.table(ids)).sin()), m.table.weight)

    model, ids = Model(body, table=nn.Embedding(320, 256), layer=nn.Linear(256, 256)), torch.tensor([3, 319])
    module = load(model.to(values).float(), ids, dynamic=[{0: Dim.AUTO}])
    assert_close(module(ids), model(ids))
    assert len(launches) == 2
    module.state_dict()
    assert module(ids[:0]).shape == (0, 320)  # which torch computes
    module(ids)
    once = sum(weight.numel() for weight in model.parameters()) * bytes_each
    assert once <= bytes_held_by(module) < 1.05 * once
