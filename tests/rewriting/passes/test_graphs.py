"""Each pass alone: a graph goes in, and the graph that comes out is compared as text."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from frostfold.analysis.effects import is_kept
from frostfold.graph.nodes import aten, fake, results, shape
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.passes import (
    control_flow,
    decomposition,
    deduplicate,
    flat_names,
    grouping,
    identities,
    in_place,
    keep,
    known_sizes,
    pin,
    regions,
    strides,
)
from tests.rewriting.graphs import evaluator_of, program_of, rewriter_of, text
from tests.support import batch_norm, randn


def test_inline_regions():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ m.w

    program = program_of(body, randn(2, 2), w=randn(2, 2))
    regions.inline_regions(program, Journal())
    assert text(program) == "_to_copy(w); _to_copy(x); matmul(_to_copy, _to_copy)"


def test_take_constant_branches():
    program = program_of(
        lambda m, x: torch.cond(m.flag, torch.sin, torch.cos, (x,)), randn(2), flag=torch.tensor(False)
    )
    assert control_flow.take_constant_branches(program, Journal(), evaluator_of(program))
    assert text(program) == "cos(x)"


def test_lift_constants():
    program = program_of(
        lambda m, x: torch.cond(x.any(), lambda t: t * m.w.exp(), torch.cos, (x,)), randn(2), w=randn(2)
    )
    control_flow.lift_constants(program, Journal())
    assert text(program) == "any(x); exp(w); cond(any, body, body, x, exp); getitem(cond)"


def test_remove_identities():
    program = program_of(lambda m, x: F.dropout(x.float().sin().detach(), 0.5, False).float().cos(), randn(2))
    identities.remove_identities(program, Journal())
    assert text(program) == "_assert_tensor_metadata(x); sin(x); cos(sin)"


def test_resolve_constant_sizes():
    program = program_of(lambda m, x: x * m.w[m.w > 0], randn(1), w=torch.tensor([1.0, -1.0, 1.0]))
    known_sizes.resolve_constant_sizes(program, Journal(), evaluator_of(program))
    identities.remove_identities(program, Journal())
    assert text(program) == "gt(w); index(w, gt); mul(x, index)"
    assert (shape(results(program.graph)[0]), program.interface.ranges) == ((2,), {})


def test_make_functional_and_reuse_temporaries():
    program = program_of(lambda m, x: x.sin().relu_().cos() + x.add_(1), randn(2))
    assert in_place.make_functional(program)
    assert text(program) == "sin(x); relu(sin); cos(relu); add_(x); add(cos, add_)"
    in_place.reuse_temporaries(program, everywhere=False)
    assert text(program) == "sin(x); relu_(sin); cos(relu_); add_(x); add(cos, add_)"


def test_reuse_temporaries_everywhere():
    program = program_of(lambda m, x: (x.sin() * m.w).cos(), randn(2), w=randn(2))
    in_place.reuse_temporaries(program, everywhere=True)
    assert text(program) == "sin(x); mul(sin, w); cos_(mul)"  # the product widens an x in half precision


def test_pool_tied_weights():
    tied = torch.nn.Parameter(randn(2))
    program = program_of(lambda m, x: x * m.a + m.b, randn(2), a=tied, b=tied)
    deduplicate.pool_tied_weights(program, Journal())
    (name,) = program.weights.values()
    assert text(program) == f"mul(x, {name}); add(mul, {name})"


def test_pool_equal_values():
    program = program_of(lambda m, x: x * m.a + m.b - m.c, randn(2), a=torch.ones(2), b=torch.ones(2), c=randn(2))
    assert deduplicate.pool_equal_values(rewriter_of(program))
    assert text(program) == "mul(x, a); add(mul, a); sub(add, c)"


def test_correct_strides():
    program = program_of(lambda m, x: m.norm(x.transpose(1, 2)), randn(2, 3, 4), norm=batch_norm(4, 1))
    strides.correct_strides(program)
    assert fake(results(program.graph)[0]).is_contiguous()


def test_mark_kept():
    program = program_of(lambda m, x: (x * m.w).sin(), randn(2), w=randn(2))
    keep.mark_kept(program, ["w", "s*"])
    assert [node.name for node in program.graph.nodes if is_kept(node)] == ["b_w", "sin"]


def test_pin():
    program = program_of(lambda m, x: x + torch.arange(x.shape[0]), randn(3), dynamic=[{0: Dim("n")}])
    pin.pin(program, pin.resolve_pins(program, {"inputs_0.0": 5}))
    assert (text(program), shape(results(program.graph)[0])) == ("arange(); add(x, arange)", (5,))


def test_flatten_names():
    program = program_of(lambda m, x: m.layer(x), randn(2), layer=torch.nn.Linear(2, 2))
    flat_names.flatten_names(program, state=set())
    assert text(program) == "linear(x, layer_weight, layer_bias)"


def test_group():
    program = program_of(lambda m, x: x.sin().cos().exp(), randn(2))
    grouping.group(program, grouping.accepting(["sin", "cos"]), "waves")
    assert text(program) == "hints_wrapper(body, x); getitem(hints_wrapper); exp(getitem)"


def test_decompose_into_groups():
    program = program_of(lambda m, x: F.silu(x) * 2, randn(2))
    decomposition.decompose_into_groups(program, grouping.accepting(["mul", "sigmoid"]), [aten.silu])
    assert text(program) == "sigmoid(x); mul(x, sigmoid); mul(mul)"
