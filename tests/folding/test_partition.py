import weakref

import pytest
import torch
from torch import nn

import frostfold
from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.folding.evaluate import Evaluator
from frostfold.folding.partition import split
from frostfold.graph.nodes import operand, results
from frostfold.rewriting.passes.keep import mark_kept
from frostfold.serialization.exported import from_exported
from tests.support import Model, batch_norm, conv, cube, export, ops, optimized, parameter, randn


@torch.library.custom_op("frostfold_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def divide(keep=()):
    model = Model(lambda m, x: x @ (m.w.T.relu() + m.b) + m.b + torch.arange(4), w=parameter(4, 4), b=parameter(4))
    program = from_exported(export(model, randn(4, 4)))
    for tensor in program.tensors.values():
        tensor.fill_(torch.nan)  # the split must not care
    mark_kept(program, keep)
    return split(program, Constants(program, Effects(program)), byte_limit=10_000)


def test_constant_graph_and_folded_values():
    division = divide()
    assert [node.name for node in division.constant] == ["numpy_t", "relu", "add", "arange"]
    assert [node.name for node in division.folded] == ["add", "arange"]


def test_every_node_exempted():
    division = divide(keep=[lambda node: True])
    assert (division.constant, division.folded) == ([], [])


def test_a_weight_is_both_folded_and_used_directly():
    report = optimized(Model(lambda m, x: (x * m.w).sin() * m.w.exp(), w=parameter(3), unused=parameter(5)), randn(3))
    assert [value.sources for value in report.folded] == [["w"]]
    assert report.after.weights == 2


@pytest.mark.parametrize("pattern", ["block.conv.weight", "block.conv", "block", "*.norm", "batch_norm", "conv2*"])
def test_keep_by_weight_module_or_node(pattern):
    block = Model(lambda m, x: m.norm(m.conv(x)), conv=conv(), norm=batch_norm())
    assert "batch_norm" in ops(optimized(Model(lambda m, x: m.block(x), block=block), cube(), keep=pattern))


def test_a_keep_that_matches_nothing_is_an_error():
    with pytest.raises(frostfold.UnusableInput, match=r"Did you mean 'conv\.weight'"):
        frostfold.optimize(export(Model(lambda m, x: m.conv(x), conv=conv()), cube()), keep="conv.wieght")


def test_a_custom_op_is_never_folded_but_its_argument_is():
    report = optimized(Model(lambda m, x: x + twice(m.w.exp()), w=randn(3)), randn(3))
    assert ops(report) == {"frostfold_tests.twice": 1, "add": 1}
    assert [node.reason for node in report.unfolded] == ["unknown op"]


def test_growth_is_spent_where_it_saves_most_work():
    def body(m, x):
        return (x * m.a.repeat(100)).sin() * (m.b.repeat(100).sin().exp().cos())

    model, size = Model(body, a=randn(10), b=randn(10)), 4000
    stored = [
        [v.sources for v in optimized(model, randn(1000), max_growth=room).folded] for room in (0, size, 2 * size)
    ]
    assert stored == [[], [["b"]], [["a"], ["b"]]]


def test_what_is_too_large_folds_as_far_as_it_is_small():
    report = optimized(Model(lambda m, x: x + m.row.exp().sin().repeat(100), row=randn(10)), randn(1000), max_growth=0)
    assert ops(report) == {"repeat": 1, "add": 1}
    assert [node.reason for node in report.unfolded] == ["too large"]


def test_dropped_weights_make_room():
    model = Model(lambda m, x: x + m.row.repeat(100), row=randn(10), unused=randn(1000))
    assert ops(optimized(model, randn(1000), max_growth=0)) == {"add": 1}


@pytest.mark.parametrize("view", [lambda w: w.t(), lambda w: w[:8, :8], lambda w: w.view(8, 8)])
def test_views_of_a_shared_weight_are_not_copied(view):
    model = Model(lambda m, ids: m.words(ids) @ view(m.words.weight), words=nn.Embedding(8, 8))
    report = optimized(model, torch.arange(4))
    assert report.after.weight_bytes == report.before.weight_bytes


def test_a_slice_of_a_private_weight_sheds_the_rest():
    assert (
        optimized(Model(lambda m, x: x + m.table[:3, ::2], table=randn(100, 4)), randn(3, 2)).after.weight_bytes == 24
    )


def test_an_expanded_constant_is_stored_once():
    assert (
        optimized(
            Model(lambda m, x: x @ m.row.exp().expand(9, 50, 4).mT, row=randn(4)), randn(9, 3, 4)
        ).after.weight_bytes
        == 16
    )


def test_the_evaluator_frees_values_as_it_goes():
    program = from_exported(export(Model(lambda m, x: x + m.w.sin().cos().exp().tanh(), w=randn(100_000)), randn(1)))
    made, alive = [], []

    def watched(op):
        def run(*args):
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(result := op(*args)))
            return result

        return run

    wanted = operand(results(program.graph)[0], 1)
    for node in program.graph.nodes:
        if node.op == "call_function":
            node.target = watched(node.target)
    Evaluator(program.tensors, torch.device("cpu")).value(wanted)
    assert alive == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: x * m.w.broadcast_to(2, 4), "view"),
        (lambda m, x: x * torch.broadcast_tensors(m.w, torch.ones(2, 1))[0], "view"),
        (lambda m, x: x * m.w.as_strided((4,), (1,)), "storage read"),
        (lambda m, x: (x * m.w.exp(), m.w), "returned"),
        (lambda m, x: x * m.w.add_(1), "mutated"),
        (lambda m, x: x * x.sum().item(), None),
    ],
)
def test_the_reason_is_the_true_one(body, reason):
    report = frostfold.preview(export(Model(body, w=randn(4)), randn(2, 4)), max_growth="1GB")
    assert {node.reason for node in report.unfolded} == {reason} - {None}
