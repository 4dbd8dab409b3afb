"""Regions that copy into their inputs and state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from frostfold.runtime.engine import self_check
from frostfold.runtime.engine.native.threads import Launcher
from tests.runtime.engine.harness import OnEngine
from tests.support import Model, assert_behaves_like, randn


def steps_with_a_cache(m, x, cache, mask):
    filled = [layer.narrow(2, 0, mask.shape[-1]) for layer in (cache[0], cache[1])]
    for keys in filled:
        keys.narrow(2, mask.shape[-1] - x.shape[2], x.shape[2]).copy_(m.layer(x))
        x = x + F.scaled_dot_product_attention(x, keys, keys, mask)
    return x


def step(new, filled, room):
    return randn(1, 2, new, 16), randn(2, 1, 2, room, 16), torch.rand(new, filled) > 0.2


def stepping():
    model = Model(steps_with_a_cache, layer=nn.Linear(16, 16))
    dynamic = [{2: Dim.AUTO}, {3: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO}]
    return model, OnEngine(model, *step(3, 5, 9), dynamic=dynamic)


def test_a_step_with_a_cache_is_one_region(chance):
    model, engine = stepping()
    assert len(engine.regions) == 1
    assert not {"aten.copy_.default", "aten.narrow.default", "aten.select.int"} & set(engine.left)
    assert_behaves_like(model, engine.natively, [step(4, 4, 7), step(1, 5, 7), step(1, 70, 90)])


def test_torch_redoes_a_region_that_has_written():
    model, engine = stepping()
    x, cache, mask = step(1, 5, 9)
    cache[0, 0, 0, 1] = torch.nan
    assert engine.regions[0].lowered.written
    assert_behaves_like(model, engine, [(x, cache, mask)])


def test_a_cache_with_gaps_is_written_where_it_is():
    model, engine = stepping()
    x, store, mask = step(1, 5, 12)
    expected = store.clone()
    torch.testing.assert_close(engine(x, store[..., :9, :], mask), model(x, expected[..., :9, :], mask))
    torch.testing.assert_close(store, expected)


def reads_then_overwrites(m, x, y):
    before = m.layer(x)
    x.copy_(before)
    return before + m.layer(x) + y


def keeps_a_clone(m, x, y):
    old = x.clone()
    x[1].copy_(m.layer(y)[0])
    return m.layer(old), old


def reads_through_a_reshape(m, x, y):
    flat, turned = x.reshape(-1), x.t().reshape(-1)
    x[0].copy_(m.layer(y)[0])
    return flat * 2 + turned


def reads_through_pieces(m, x, y):
    first, _ = x.split([1, 3])
    x[0].copy_(m.layer(y)[0])
    return first * 2


def writes_twice_and_backwards(m, x, y):
    x[2].copy_(m.layer(y)[0])
    middle = m.layer(x[2])
    x[2].copy_(middle)
    x[0].copy_(middle)
    x[3].copy_(x[0])
    return m.layer(x)


def is_read_by_torch_afterwards(m, x, y):
    written = x[1:3].copy_(m.layer(y)[0])
    return x.cumsum(0), y.cumsum(0), written, x[1]


def reads_another_input_around_the_write(m, x, y):
    before, copied = m.layer(y), y.t().reshape(-1)[1:]
    x.copy_(before * 2)
    return m.layer(y), copied


def only_writes_state(m, x, y):
    m.state[1].copy_(m.layer(x)[0] + m.state[0])
    m.state[2].copy_(m.state[1] * 2)
    return y


BODIES = [
    reads_then_overwrites,
    keeps_a_clone,
    reads_through_a_reshape,
    reads_through_pieces,
    writes_twice_and_backwards,
    is_read_by_torch_afterwards,
    reads_another_input_around_the_write,
    only_writes_state,
]


@pytest.mark.parametrize("body", BODIES)
def test_writes_are_seen_as_in_torch_even_by_overlapping_inputs(body):
    model = Model(body, layer=nn.Linear(8, 8), state=randn(3, 8)).requires_grad_(False)
    engine = OnEngine(model, randn(4, 8), randn(4, 8))
    for start in (0, 1, 3, 4):
        stores = randn(8, 8).repeat(2, 1, 1)
        with torch.no_grad():
            pairs = zip((engine.model, engine), stores, strict=True)
            expected, actual = (run(store[:4], store[start : start + 4]) for run, store in pairs)
        torch.testing.assert_close((actual, stores[1]), (expected, stores[0]))
    for node, value in engine.executable.values.items():
        if getattr(node, "name", "").endswith("state"):
            torch.testing.assert_close(value, engine.model.state)


@pytest.mark.parametrize("is_written_first", [True, False])
def test_a_bad_index_leaves_the_input_as_torch_would(is_written_first):
    def body(m, x, ids):
        if is_written_first:
            x[0].copy_(m.layer(m.layer.bias))
        x[1].copy_(m.layer(m.table(ids))[0])
        return m.layer(x)

    model = Model(body, layer=nn.Linear(8, 8), table=nn.Embedding(5, 8))
    engine, given = OnEngine(model, randn(2, 8), torch.tensor([1])), torch.ones(2, 2, 8)
    for run, x in zip((model, engine), given, strict=True):
        with torch.no_grad(), pytest.raises(IndexError):
            run(x, torch.tensor([5]))
    torch.testing.assert_close(given[1], given[0])


def test_the_check_at_load_compares_what_is_written(monkeypatch):
    model, x = Model(lambda m, x, y: (x.copy_(y * 2 + 1), y)[1]), randn(4, 8)
    (region,) = OnEngine(model, x, randn(4, 8)).regions
    inputs = [randn(4, 8) for _ in region.region.inputs]
    self_check.compared(region, {})(*inputs)
    torch.testing.assert_close(inputs[1], inputs[0] * 2 + 1)
    monkeypatch.setattr(Launcher, "__call__", lambda *_: True)
    with pytest.raises(self_check.Disagreement):
        self_check.compared(region, {})(randn(4, 8), randn(4, 8))
