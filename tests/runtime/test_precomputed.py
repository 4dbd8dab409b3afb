import pytest
import torch
from torch import nn

import frostfold
from frostfold.runtime import precomputed
from tests.support import Model, assert_behaves_like, randn, save


def relative_positions():
    def body(m, x):
        hidden = x.tanh()
        returned = m.table.flip(0)
        return hidden + m.table[m.index].permute(2, 0, 1), returned

    return Model(body, table=nn.Parameter(randn(9, 2)), index=torch.randint(9, (5, 5)))


def ops_of_a_call(loaded, x):
    with torch.profiler.profile() as profile:
        loaded(x)
    return {event.name for event in profile.events()}


def test_a_constant_that_is_not_stored_is_computed_once_and_follows_its_weights(tmp_path):
    model, x = relative_positions(), randn(2, 5, 5)
    loaded = frostfold.load(save(tmp_path, model, x))
    assert "aten::index" not in ops_of_a_call(loaded, x)
    for result in loaded(x):
        result.zero_()
    torch.testing.assert_close(loaded(x), model(x))
    other = relative_positions()
    loaded.load_state_dict(other.state_dict())
    torch.testing.assert_close(loaded(x), other(x))


def test_a_constant_without_room_is_computed_on_each_call(tmp_path, monkeypatch):
    monkeypatch.setattr(precomputed, "_ALLOWANCE", 0)
    x = randn(2, 5, 5)
    assert "aten::index" in ops_of_a_call(frostfold.load(save(tmp_path, relative_positions(), x)), x)


def filled_in(m, x, then):
    table = torch.zeros(5, 5)
    table[1:] = m.row
    early = table.cumsum(0)
    table[0] += 2
    return then(table, x) + early


def written_from_the_input(table, x):
    table[2] += x[0]
    return table * x


def read_between_writes(table, x):
    first = table * x
    table[3] = 7.0
    return first + table


def written_through_a_dynamic_view(table, x):
    table[x[0].argmax()[None]] += 1
    return table * x


@pytest.mark.parametrize(
    "then", [torch.mul, written_from_the_input, read_between_writes, written_through_a_dynamic_view]
)
def test_a_tensor_that_is_filled_in_is_computed_once_only_if_no_call_can_change_it(tmp_path, then):
    model = Model(lambda m, x: filled_in(m, x, then), row=randn(5))
    loaded = frostfold.load(save(tmp_path, model, randn(5, 5)))
    assert ("aten::cumsum" in ops_of_a_call(loaded, randn(5, 5))) == (then is not torch.mul)
    assert_behaves_like(model, loaded, [(randn(5, 5),) for _ in range(3)])
