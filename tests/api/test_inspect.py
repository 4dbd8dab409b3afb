import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import frostfold
from frostfold import digest
from tests.support import Model, batch_norm, conv, cube, parameter, randn, save

PRODUCTS = {
    "grouped conv": lambda: (conv(groups=2, stride=2), cube()),
    "transposed conv": lambda: (nn.ConvTranspose2d(4, 6, 3, stride=2), cube()),
    "linear": lambda: (nn.Linear(4, 7), cube()),
    "matmul": lambda: (Model(lambda m, x: x @ m.w, w=randn(4, 9)), cube()),
    "einsum": lambda: (Model(lambda m, x: torch.einsum("...ij,jk->...ik", x, m.w), w=randn(4, 9)), cube()),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_flops_agree_with_torch(tmp_path, name, decomposed):
    layer, x = PRODUCTS[name]()
    with FlopCounterMode(display=False) as counter:
        layer(x)
    model = Model(lambda m, x: m.layer(x), layer=layer)
    path = save(tmp_path, model, x, decomposed=decomposed, dynamic=[{0: torch.export.Dim.AUTO}])
    summary = frostfold.inspect(path)
    assert summary.flops == summary.modules["layer"].flops == counter.get_total_flops()


def test_attention_counts_both_products(tmp_path):
    model = Model(lambda m, q, k: functional.scaled_dot_product_attention(q, k, k))
    assert frostfold.inspect(save(tmp_path, model, randn(2, 3, 5, 8), randn(2, 3, 7, 8))).flops == 4 * 2 * 3 * 5 * 7 * 8


def test_fused_kernels_do_the_same_work(tmp_path, onednn_wins):
    block = nn.Sequential(conv(), batch_norm())
    model = Model(lambda m, x: m.linear(m.block(x).relu() + x).relu(), block=block, linear=nn.Linear(4, 9))
    report = frostfold.preview(save(tmp_path, model, cube()), target="cpu")
    assert any(kind.startswith("mkldnn.") for kind in report.after.ops_by_kind)
    assert report.after.flops == report.before.flops
    assert report.after.modules["block.0"].flops == report.before.modules["block.0"].flops


@pytest.mark.parametrize("decomposed", [False, True])
def test_mutated_state_is_found_through_views_and_regions(tmp_path, decomposed):
    def body(m, x, y):
        m.cache[1:].copy_(x[0, 0, 0, 1:])
        with torch.no_grad():
            m.steps.add_(1)
        m.table.double().mul_(2)
        y.mul_(2)
        return m.norm(x).relu_() + m.table + m.cache + y

    model = Model(body, cache=randn(4), steps=torch.zeros(()), table=randn(4), norm=batch_norm())
    model.norm.train()
    summary = frostfold.inspect(save(tmp_path, model, cube(), randn(4), decomposed=decomposed))
    statistics = {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    assert set(summary.mutated) == {"cache", "steps", summary.inputs[1].name, *statistics}


def test_fusion_groups_are_listed_by_kind(tmp_path):
    def body(m, x):
        for kind in ("wave", "wave", "other"):
            x = torch.ops.higher_order.hints_wrapper(lambda y: y.sin().cos(), (x,), {}, hints={"kind": kind})
        return x

    assert frostfold.inspect(save(tmp_path, Model(body), randn(3))).fusion_groups == {"wave": 2, "other": 1}


@pytest.mark.parametrize("everything", [False, True])
def test_module_rows_add_up(tmp_path, everything):
    heads = {f"head_{letter}": nn.Linear(4, 4) for letter in "abcdefghijklmnop"}
    stack = nn.Sequential(*(Model(lambda m, x: m.conv(x) * m.gain, conv=conv(), gain=parameter(4)) for _ in range(3)))
    model = Model(lambda m, x: sum(getattr(m, name)(m.stack(x)) for name in heads), stack=stack, **heads)
    summary = frostfold.inspect(save(tmp_path, model, cube()))
    rows = digest.by_module(summary, everything=everything)
    assert (len(rows) > 12) == everything
    for measure in digest.COSTS:
        assert sum(measure.of(row.costs[0]) for row in rows) == measure.of(summary)
