"""Caches and other pytrees as inputs and outputs, whether or not their classes are registered."""

import dataclasses
import json
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import frostfold
from frostfold.graph import pytrees
from tests.support import assert_close, randn


@dataclasses.dataclass
class Fields:
    keys: torch.Tensor
    values: torch.Tensor
    extra: torch.Tensor | None = None


Named = namedtuple("Named", ["keys", "values"])


class Pair:
    def __init__(self, keys, values, scale=2):
        self.keys, self.values, self.scale = keys, values, scale


def register_pair(key):
    def with_keys(pair):
        return [(key(0, "keys"), pair.keys), (key(1, "values"), pair.values)], pair.scale

    pytree.register_pytree_node(
        Pair,
        lambda pair: ([pair.keys, pair.values], pair.scale),
        lambda parts, scale: Pair(*parts, scale),
        serialized_type_name="tests.Pair",
        flatten_with_keys_fn=with_keys,
    )


KINDS = {
    "dataclass": (Fields, lambda: torch.export.register_dataclass(Fields, serialized_type_name="tests.Fields")),
    "namedtuple": (Named, lambda: pytree._register_namedtuple(Named, serialized_type_name="tests.Named")),
    "by position": (Pair, lambda: register_pair(lambda index, _: pytree.SequenceKey(index))),
    "by attribute": (Pair, lambda: register_pair(lambda _, name: pytree.GetAttrKey(name))),
}


class Step(nn.Module):
    def forward(self, state):
        assert state.keys.shape[0] <= 2 * state.values.shape[0]
        return type(state)(state.keys + 1, state.values * 2)


def unregister(cls):
    if cls in pytree.SUPPORTED_NODES:
        name = pytree.SUPPORTED_SERIALIZED_TYPES[cls].serialized_type_name
        pytree._deregister_pytree_node(cls)
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.pop(name, None)


@pytest.fixture
def saved(tmp_path):
    def save(kind):
        cls, register = KINDS[kind]
        register()
        shapes = torch.export.ShapesCollection()
        state = cls(randn(5), randn(3))
        shapes[state.keys] = shapes[state.values] = {0: Dim.AUTO}
        program = torch.export.export(Step(), (state,), dynamic_shapes=shapes)
        assert program._guards_code
        torch.export.save(program, tmp_path / "step.pt2")
        return tmp_path / "step.pt2"

    yield save
    for cls, _ in KINDS.values():
        unregister(cls)


@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_object_goes_in_and_out_and_its_guards_hold(saved, tmp_path, kind, is_registered):
    path, cls = saved(kind), KINDS[kind][0]
    if not is_registered:
        unregister(cls)
    assert frostfold.optimize(path, tmp_path / "out.pt2").report.verification
    step = frostfold.load(tmp_path / "out.pt2")
    make = cls if is_registered or cls is not Pair else lambda *parts: parts
    keys, values = randn(6), randn(4)
    twice = step(step(make(keys, values)))
    assert isinstance(twice, cls) == is_registered
    for actual, expected in zip(pytree.tree_leaves(twice), (keys + 1 + 1, values * 4), strict=True):
        assert_close(actual, expected)
    with pytest.raises(frostfold.InputRejected, match="Guard failed"):
        step(make(randn(9), randn(4)))


def test_a_class_may_be_registered_after_loading_and_its_settings_must_match(saved):
    path = saved("by position")
    unregister(Pair)
    step = frostfold.load(path)
    with pytest.raises(frostfold.InputRejected, match="cannot take a Pair apart"):
        step(Pair(randn(5), randn(3)))
    KINDS["by position"][1]()
    assert_close(step(Pair(torch.ones(5), randn(3)))[0], torch.full((5,), 2.0))
    with pytest.raises(frostfold.InputRejected, match="other parts or settings"):
        step(Pair(randn(5), randn(3), scale=3))


def test_a_field_that_was_none_at_export_is_not_ignored(saved):
    path = saved("dataclass")
    unregister(Fields)
    with pytest.raises(frostfold.InputRejected, match="extra"):
        frostfold.load(path)(Fields(randn(5), randn(3), extra=randn(1)))


def test_a_cache_is_rebuilt_only_from_the_classes_of_transformers():
    from transformers import DynamicCache

    def rebuilt(layers):
        name = "transformers.cache_utils:DynamicCache"
        context = json.dumps({"_t": "obj", "p": name, "s": {"layers": layers}})
        spec = pytrees.decode(json.dumps([1, {"type": name, "context": context, "children_spec": []}]))
        return pytree.tree_unflatten([], spec)

    assert type(rebuilt([])) is DynamicCache
    assert type(rebuilt({"_t": "seq", "p": "builtins:print", "v": []})) is pytrees.Parts
    assert type(rebuilt({"_t": "obj", "p": "pathlib:Path", "s": {}})) is pytrees.Parts
