import math

import pytest
import torch

from frostfold.graph import scratch, tensors
from tests.support import randn


def test_only_the_same_elements_of_the_same_memory_are_tied():
    w, empty, blank = randn(4, 4), randn(0), torch.empty(4, device="meta")
    named = {"w": w, "copy": w.clone(), "alias": w.detach(), "turned": w.T, "ints": w.view(torch.int32), "row": w[0]}
    assert tensors.ties(named | {"e": empty, "f": empty, "m": blank, "n": blank}) == [["w", "alias"]]
    assert tensors.by_storage(named) == [["w", "alias", "turned", "ints", "row"], ["copy"]]


def test_same_bits_compares_values_in_any_layout():
    w = torch.tensor([[0.0, math.nan], [2.0, 3.0]])
    assert tensors.same_bits(w, w.T.contiguous().T)
    assert tensors.same_bits(w[:1].expand(2, 2), w[:1].repeat(2, 1))
    assert not tensors.same_bits(w, w.T)
    assert not tensors.same_bits(w[0, 0], -w[0, 0])


@pytest.mark.parametrize(
    ("sizes", "strides", "dense", "materialized"),
    [((2, 3), (20, 2), (3, 1), (3, 1)), ((2, 3), (1, 9), (1, 2), (1, 2)), ((2, 3), (0, 4), (0, 1), (1, 2))],
)
def test_strides_without_gaps_keep_the_order_of_dimensions(sizes, strides, dense, materialized):
    assert tensors.dense_strides(sizes, strides) == dense
    assert tensors.materialized_strides(sizes, strides) == materialized


def test_held_tensors_share_few_nameless_files_and_outlive_their_holder(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "ALLOWANCE", 0)
    monkeypatch.setattr(scratch, "_SMALLEST_FILE", 0)
    opened, create = [], scratch.tempfile.TemporaryFile
    monkeypatch.setattr(scratch.tempfile, "TemporaryFile", lambda: opened.append(create(dir=tmp_path)) or opened[-1])
    given = [randn(100 + count).to(dtype) for count in range(100) for dtype in (torch.float64, torch.bfloat16)]
    held = list(map(scratch.Scratch().hold, given))
    torch.testing.assert_close(held, given, rtol=0, atol=0)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in held)
    assert 0 < len(opened) < 15
    assert all(file.closed for file in opened)
