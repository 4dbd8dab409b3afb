"""The inputs that verification makes up must exercise the program, and must stay valid."""

import math

import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch.export import Dim

import frostfold
from frostfold.graph.sample_inputs import InputMaker
from frostfold.serialization.exported import from_exported
from tests.support import Model, export, randn

ONES = torch.ones(2, 8, dtype=torch.long)


def variations(body, example, dynamic=None, **members):
    program = from_exported(export(Model(body, **members), example, dynamic=dynamic))
    return [case.inputs[0] for case in InputMaker(program).cases(None)[1:]]


def agree(first, second, *example):
    return frostfold.verify(export(Model(first), *example), export(Model(second), *example))


@pytest.mark.parametrize(
    ("body", "top"),
    [
        (lambda m, ids: nn.functional.embedding(ids, m.table), 999),
        (lambda m, ids: m.table[ids.flatten().int() + 2], 997),
        (lambda m, ids: m.table.gather(1, ids[:, :4]), 49),
        (lambda m, ids: m.table[ids].sum() + nn.functional.one_hot(ids, 30), 29),
        (lambda m, ids: torch.cond(m.table.sum() > 0, lambda i: m.table[i], lambda i: -m.table[i], (ids,)), 999),
    ],
)
def test_ids_span_the_smallest_table_that_they_index(body, top):
    drawn = torch.stack(variations(body, ONES, table=randn(1000, 50)))
    assert (drawn.min(), drawn.max()) == (0, top)
    assert len(drawn.unique()) >= 16


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("shown", "dtype"), [(1, torch.long), (True, torch.bool), (False, torch.bool), (1, torch.float32)]
)
def test_masks_hide_the_left_and_whole_rows(shown, dtype, rows):
    masks = variations(lambda m, mask: mask * 2, torch.full((rows, 8), shown, dtype=dtype))
    hidden = torch.cat([mask == (not shown) for mask in masks])
    assert hidden.all(-1).any()
    if dtype != torch.float32:
        assert (hidden[:, 0] & ~hidden[:, -1]).any()
        assert (~hidden[:, 0] & hidden[:, -1]).any()


def test_an_additive_mask_keeps_its_two_values():
    example = torch.tensor([[0, 0, 0, -math.inf]])
    masks = torch.cat(variations(lambda m, mask: mask * 2, example))
    assert masks.unique().tolist() == [-math.inf, 0]
    assert masks[:, 0].isinf().any()


@pytest.mark.parametrize("dynamic", [None, [{0: Dim("n", max=50)}]])
def test_a_permutation_stays_one(dynamic):
    example = torch.randperm(20)
    orders = variations(lambda m, order: torch.empty_like(order).index_put((order,), order), example, dynamic)
    assert [order.sort().values.tolist() for order in orders] == [list(range(len(order))) for order in orders]
    assert not torch.equal(orders[0], example)


def test_offsets_stay_in_order():
    for offsets in variations(lambda m, offsets: offsets.diff(), torch.tensor([0, 2, 7, 8, 20])):
        assert (offsets[0], offsets[-1], bool((offsets.diff() > 0).all())) == (0, 20, True)


@pytest.mark.parametrize("value", [0.0, 1.0, math.nan, math.inf, -math.inf])
def test_a_degenerate_example_is_no_obstacle(value):
    example = torch.full((1, 8), value)
    assert not agree(lambda m, x: x + 0, lambda m, x: x.flip(-1), example)
    example[0, 1:] = randn(7)
    assert not agree(lambda m, x: x.softmax(-1), lambda m, x: (x * 1.01).softmax(-1), example)


@pytest.mark.parametrize("example", [ONES, ONES * 0, ONES.byte()])
def test_integers_that_index_nothing_take_other_values(example):
    assert not agree(lambda m, x: x * 3, lambda m, x: x * x * 3, example)


def test_it_is_said_when_only_the_example_ran():
    result = agree(*[lambda m, x: torch.linalg.cholesky(x)] * 2, torch.eye(12))
    assert (result.passed, result.example_only, result.cases) == (True, True, ["the example"])
    assert "positive-definite" in result.skipped["variation 1 of the example"]
    assert "Only the example" in frostfold.digest.verdict(result)[1]


def count_down(step):
    return lambda m, x: while_loop(lambda left: left.sum() > 0, lambda left: (left - step(x),), (x * 0 + 3,))[0]


def test_a_variation_that_never_ends_is_given_up():
    result = agree(*[count_down(torch.clone)] * 2, torch.rand(8) + 1)
    assert (result.passed, result.example_only) == (True, False)
    assert "has not ended" in result.skipped["variation 2 of the example"]


def test_a_second_program_that_never_ends_is_different():
    assert "has not ended" in agree(count_down(torch.clone), count_down(torch.neg), torch.rand(8) + 1).failure
