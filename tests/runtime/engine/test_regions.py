"""How ops are cut into regions and joined into kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.runtime.engine.harness import OnEngine
from tests.support import Model, assert_behaves_like, batch_norm, conv, randn

FUSED = {
    "a chain": (lambda m, x: (x * 2 + 1).tanh().where(x > 0, x), {"elementwise": 1}),
    "a chain across views": (lambda m, x: ((x * 2).flatten(1).exp().view(2, 8, 8, 4) + 1).relu(), {"elementwise": 1}),
    "a product's epilogue": (lambda m, x: F.gelu(m.layer(x)) * 2 + x, {"product": 1}),
    "a gate": (lambda m, x: F.silu(m.layer(x)) * m.layer(x), {"product": 2}),
    "a norm's epilogue": (lambda m, x: F.layer_norm(x, (8,)).relu() + x, {"reduction": 1}),
    "pieces written in place": (
        lambda m, x: torch.cat([m.layer(x), m.layer(x).relu()], -1).sum(-1),
        {"product": 2, "reduction": 1},
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_elementwise_work_joins_the_kernel_before_it(name):
    (body, kernels), x = FUSED[name], randn(2, 4, 8, 8)
    engine = OnEngine(Model(body, layer=nn.Linear(8, 8)), x)
    engine.check(x)
    assert (engine.kernels, engine.left) == (kernels, [])


def reads_state_before_and_after_a_write(m, x):
    before = m.state * x
    m.state.add_(before)
    return before + m.state * 2, m.state[0] * 3


def reads_a_view_after_a_write_to_its_base(m, x):
    doubled = x * 2
    row, total = doubled[0], doubled.sum(0)
    doubled.mul_(3)
    return row + total


def writes_its_input(m, x):
    tripled, row = x * 3, x[0]
    x.mul_(2)
    return tripled + row * 2


def returns_aliases_and_copies(m, x):
    y = x * 2
    return y, F.dropout(y, 0.5, False), y.type_as(x), y.contiguous(), y.clone(), y.t().reshape(-1), m.state.clone()


def reads_what_it_padded(m, x):
    y = x * 2
    return F.pad(y, (1, 1)), y, y.view(-1) * 2, F.pad(y, (2, 0), value=3.0), y @ y.T


@pytest.mark.parametrize(
    "body",
    [
        reads_state_before_and_after_a_write,
        reads_a_view_after_a_write_to_its_base,
        writes_its_input,
        returns_aliases_and_copies,
        reads_what_it_padded,
    ],
)
def test_writes_and_aliases_are_seen_as_in_torch(body):
    model = Model(body, state=randn(3, 9))
    engine = OnEngine(model, randn(3, 9))
    assert engine.kernels
    assert_behaves_like(model, engine.natively, [(randn(3, 9),) for _ in range(3)])


def test_pieces_that_are_joined_twice_and_read_elsewhere_too():
    def body(m, x):
        one, other = m.layer(x), m.layer(x).relu()
        inner = torch.cat([one, other, one], 1)
        return torch.cat([F.pad(inner, (1, 2)), F.pad(other, (3, 0))], 1).softmax(-1), one.flatten(1).sum(1)

    x = randn(2, 3, 8)
    engine = OnEngine(Model(body, layer=nn.Linear(8, 8)), x)
    engine.check(x)
    assert not engine.left


def test_a_lookup_that_nothing_reads_still_raises():
    model = Model(lambda m, ids, x: (m.table(ids), x * 2)[1], table=nn.Embedding(7, 4))
    with pytest.raises(IndexError):
        OnEngine(model, torch.tensor([1]), randn(3))(torch.tensor([7]), randn(3))


def test_slices_at_lengths_that_they_overshoot():
    def body(m, x):
        y = x + 1
        return y[:, 3:] * 2, y[:, :4] * 2, y[:, -4:] * 2, y[:, :-2] * 2, F.pad(y, (0, -y.shape[1] % 4))

    engine = OnEngine(Model(body), randn(2, 7), dynamic=[{1: Dim.AUTO}])
    for length in (5, 17):
        engine.check(randn(2, length))
    for x in (randn(2, length) for length in range(5)):  # which export's guards would refuse
        function = engine.executable.bound_to({})
        torch.testing.assert_close(engine.executable.run(function, [x]), list(body(None, x)))


def test_an_op_that_is_given_up_halfway_leaves_nothing_behind():
    """The conv is padded before its groups turn out too small."""
    model, x = Model(lambda m, x: m.conv(m.conv(x) * 2) + 1, conv=conv(groups=2)), randn(2, 4, 5, 5)
    engine = OnEngine(model, x)
    engine.check(x)
    assert engine.kernels == {"elementwise": 2}


def test_a_float_that_is_cast_to_a_flag_counts_as_zero_or_one():
    engine = OnEngine(Model(lambda m, x, mask: x * mask.bool()), randn(5), torch.ones(5))
    engine.check(randn(5), torch.tensor([0.5, -2, 0, -0.0, torch.nan]))
    assert engine.kernels == {"elementwise": 1}
    assert "aten.to.dtype" not in engine.left


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.float64])
def test_a_copy_keeps_a_dtype_that_kernels_cannot_store(dtype):
    def body(m, x, other):
        return x * 2, m.table.t().clone(), other.expand_as(x + 1).to(dtype, copy=True)

    inputs = randn(3, 4), (torch.rand(4).double() * 200).to(dtype)
    engine = OnEngine(Model(body, table=(torch.rand(3, 4).double() * 200).to(dtype)), *inputs)
    engine.check(*inputs)
    assert engine.kernels


def test_static_kernels_beside_a_dynamic_input():
    model = Model(lambda m, x: (m.gain * 2).type_as(x) + 1, gain=randn(4))
    engine = OnEngine(model, randn(3, 4), dynamic=[{0: Dim.AUTO}])
    engine.check(randn(5, 4))
    assert engine.kernels


# Ops whose recorded strides are not those of torch's kernel, or whose kernel goes by more than the order of strides.
LAID_OUT = {
    "a batch norm of a transposed input": (lambda m, x: m.norm((x * 2).movedim(1, -1)), lambda: randn(2, 4, 4, 4)),
    "a 1d pool": (lambda m, x: F.max_pool1d((x * 2).mT, 3, 2, 1), lambda: randn(2, 6, 4)),
    "a conv of one channel": (lambda m, x: m.conv(x), lambda: randn(2, 4, 4, 1).permute(0, 3, 1, 2)),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_results_have_the_strides_that_torch_gives_them(name):
    body, make = LAID_OUT[name]
    model, x = Model(body, norm=batch_norm(), conv=conv(in_channels=1)), make()
    engine = OnEngine(model, torch.zeros(x.shape))
    assert not engine.left
    assert engine.natively(x)[0].stride() == model(x).stride()
