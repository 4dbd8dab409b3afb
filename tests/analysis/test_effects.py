"""State, in-place ops and random numbers: what a program does besides computing its results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    Model,
    batch_norm,
    conv,
    cube,
    ops,
    optimized,
    parameter,
    randn,
)


def test_counter(check):
    check(Model(lambda m, x: x * m.count.add_(1), count=torch.ones(1)), randn(3))


def test_state_is_read_before_it_is_written(check):
    def body(m, x):
        new = m.memory * 0.5 + x
        m.memory.copy_(new)
        return new

    # Once it is decomposed, torch itself returns the buffer in the place of the new value.
    check(Model(body, memory=randn(3)), randn(3), scribble=False)


def test_state_is_written_through_a_view(check):
    def body(m, x):
        m.table[1].add_(x)
        return x + m.table.sum(0)

    check(Model(body, table=torch.zeros(2, 3)), randn(3))


@pytest.mark.parametrize(
    "alias",
    [
        lambda t: F.dropout(t, 0.5, False),
        lambda t: t.type_as(t),
        lambda t: t.float(),
        lambda t: t.contiguous(),
        lambda t: t.reshape(3, 1),
        lambda t: t.detach(),
        lambda t: torch.einsum("i->i", t),
        lambda t: torch.broadcast_tensors(t, t)[0],
        lambda t: torch.meshgrid(t, indexing="ij")[0],
        lambda t: torch.atleast_2d(t),
        lambda t: t.chunk(3)[1],
        lambda t: t.sum_to_size(3),
        lambda t: t.as_strided((2,), (1,), 1),
    ],
)
def test_state_is_written_through_an_alias_that_no_schema_need_declare(alias):
    def body(m, x):
        before = m.state.exp()
        alias(m.state).add_(1)
        return x * before + m.state.sin()

    optimized(Model(body, state=randn(3)), randn(3))


def test_two_buffers_share_storage_and_one_is_written():
    class Shared(Model):
        def __deepcopy__(self, memo):
            return build(self.whole.clone())

    def build(whole):
        return Shared(lambda m, x: m.whole.add_(1)[:2] * m.part.exp() + x, whole=whole, part=whole[1:3])

    optimized(build(randn(4)), randn(2))


def test_state_is_written_inside_regions():
    def body(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            m.count.mul_(2)
        return x * m.count.sqrt()

    optimized(Model(body, count=torch.ones(3)), randn(3))


def test_scratch_starts_from_a_weight(check):
    def body(m, x):
        total = 2 * m.start
        total += x
        return total.tanh()

    assert len(check(Model(body, start=parameter(3)), randn(3)).folded) == 1


@pytest.mark.parametrize("start", [torch.clone, torch.exp])
def test_scratch_is_assigned_by_slice(check, start):
    def body(m, x):
        row = start(m.template)
        row[:2] += x[:2]
        return 3 * row

    check(Model(body, template=randn(4)), randn(4))


def test_input_is_written(check):
    check(Model(lambda m, x: x.mul_(m.gain.exp()).sum(), gain=randn(3)), randn(3))


def test_input_is_written_between_a_conv_and_its_norm(check):
    def body(m, x):
        features = m.conv(x)
        x.zero_()
        return m.norm(features)

    check(Model(body, conv=conv(), norm=batch_norm()), cube())


def test_conv_output_is_written_before_its_norm(check):
    def body(m, x):
        features = m.conv(x)
        features[:, 0] = 1
        return m.norm(features)

    check(Model(body, conv=conv(), norm=batch_norm()), cube())


def test_a_write_through_reshape_still_reaches_a_conv_output(check):
    def body(m, x):
        features = m.conv(x) + 1
        features.reshape(-1)[::3] = 0
        return features

    check(Model(body, conv=conv()), cube())


def test_an_earlier_view_sees_an_in_place_op(check):
    def body(m, x):
        hidden = m.linear(x)
        first = hidden[0]
        return hidden.relu_() + first

    check(Model(body, linear=nn.Linear(4, 4)), randn(3, 4))


def test_as_strided_sees_the_original_layout(check):
    check(Model(lambda m, x: (m.conv(x) * 2).as_strided((5, 5), (7, 1), 3) + 1, conv=conv()), cube())


def test_training_mode_keeps_its_behaviour_and_is_reported(check):
    model = Model(
        lambda m, x: m.drop(m.norm(m.conv(x))) + m.norm.running_mean, conv=conv(), norm=batch_norm(), drop=nn.Dropout()
    )
    assert ".eval()" in check(model.train(), cube()).warnings[0]


def test_random_constructor(check):
    check(Model(lambda m, x: x + torch.rand(3) - torch.rand(3)), randn(3))


def test_noise_on_weights(check):
    check(
        Model(lambda m, x: x * (m.mean + torch.randn_like(m.mean)) + F.dropout(m.mean, 0.5, True), mean=parameter(8)),
        randn(8),
    )


def test_an_unused_draw_still_advances_the_generator():
    optimized(Model(lambda m, x: [torch.rand(5), x + torch.rand(3)][1]), randn(3))


def test_noise_falls_in_the_original_memory_order(check):
    check(Model(lambda m, x: F.dropout(m.conv(x), 0.5, True), conv=conv()), cube())


def test_two_results_of_a_region_share_storage():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            whole = x * x[x > 0].sum()  # the size of the selection keeps the region from being inlined
            view = whole.t()
        return whole.abs(), view + 1

    report = optimized(Model(body), randn(3, 4), target="cpu")
    assert ops(report).keys() >= {"wrap_with_autocast", "abs"}


def test_a_sparse_tensor_shares_its_values():
    def body(m, x):
        values = m.w.exp()
        sparse = torch.sparse_coo_tensor(m.positions, values, (5,))
        values.mul_(x)
        return sparse.to_dense()

    assert "mul_" in ops(optimized(Model(body, w=randn(2), positions=torch.tensor([[1, 4]])), randn(2)))
