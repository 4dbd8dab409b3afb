"""What keeps memory flat and time linear gives the same results, here with its thresholds lowered to a small model."""

import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import frostfold
from benchmarks import scale
from frostfold.files import mapping, uncached
from frostfold.folding import blocks
from frostfold.graph import scratch
from frostfold.verification import low_precision
from tests.support import Model, assert_behaves_like, batch_norm, conv, cube, optimized, parameter, randn, save


@pytest.fixture
def as_if_large(monkeypatch):
    lowered = [(scratch, "ALLOWANCE"), (scratch, "_SMALLEST_FILE"), (low_precision, "_MOST_HELD")]
    for module, name in (*lowered, (mapping, "WINDOW")):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 8)
    monkeypatch.setattr(uncached, "_STRETCH", 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "constant",
    [
        lambda m: (m.w.float() * m.row.float() + m.column.float()).to(m.w.dtype),
        lambda m: m.w.t() / m.column.t() - m.w.t().abs(),
        lambda m: (scaled := m.w * 3) * scaled.round() + scaled.sum(0),
        lambda m: m.w * (torch.arange(9)[:, None] * 2 + 257) / (torch.arange(9)[:, None] + 2049),
        lambda m: (m.w * m.row)[None].expand(2, 9, 7) * m.row[0] / 7,
    ],
)
def test_blocks_give_the_same_bits(as_if_large, constant, dtype):
    model = Model(lambda m, x: x.maximum(constant(m)), w=parameter(9, 7), row=parameter(7), column=parameter(9, 1))
    report = optimized(model.to(dtype), randn(1).to(dtype), exact=True, tolerance=0)
    assert len(report.folded) == 1


def network():
    return Model(lambda m, x: m.head(m.norm(m.conv(x)).relu()), conv=conv(), norm=batch_norm(), head=nn.Linear(4, 8))


@pytest.mark.parametrize("weights", ["both", "external"])
@pytest.mark.parametrize("precision", ["original", "bf16", "int8"])
def test_scratch_files_and_decoding_at_each_use_change_nothing(tmp_path, onednn_wins, request, weights, precision):
    source, x = save(tmp_path, network(), cube()), cube()
    save_file({"inputs_0": randn(8, 2, 4, 4, 4)}, inputs := tmp_path / "inputs.safetensors")
    options = {"target": "cpu", "weights": weights, "precision": precision, "inputs": inputs}
    options |= {} if precision == "original" else {"max_error": 0.1}
    usual = frostfold.optimize(source, tmp_path / "usual.pt2", **options).report
    request.getfixturevalue("as_if_large")
    large = frostfold.optimize(source, tmp_path / "large.pt2", **options).report
    assert large.verification.error == pytest.approx(usual.verification.error, abs=1e-6)
    assert torch.equal(frostfold.load(tmp_path / "usual.pt2")(x), frostfold.load(tmp_path / "large.pt2")(x))


def test_a_held_tensor_keeps_its_layout_outside_memory(as_if_large):
    tensor = randn(3, 1, 5).permute(2, 1, 0).expand(5, 2, 3)
    held = scratch.Scratch().hold(tensor)
    assert (held.stride(), held.tolist()) == (tensor.stride(), tensor.tolist())
    assert held.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("kind", scale.KINDS)
def test_a_graph_deeper_than_the_recursion_limit_goes_through_every_step(tmp_path, kind):
    scale.write_chain(scale.KINDS[kind](), 2 * sys.getrecursionlimit(), source := tmp_path / "chain.pt2")
    results = {name: step() for name, step in scale.steps(source).items()}
    assert results["optimize"].report.verification.passed
    assert results["diff"].before.ops == results["inspect"].ops > sys.getrecursionlimit()


def test_a_long_chain_of_constants_is_reported_link_by_link(tmp_path):
    def forward(m, x):
        constant = m.w
        for _ in range(100):
            x = x * (constant := constant.cos())
        return x

    model = Model(forward, w=randn(3))
    report = frostfold.optimize(save(tmp_path, model, randn(3)), tmp_path / "out.pt2", skip="pool-constants").report
    assert (report.folded[2].sources, report.folded[2].ops) == (["w"], ["cos"] * 3)
    assert (report.folded[-1].sources, report.folded[-1].ops) == ([report.folded[-2].name], ["cos"])
    assert_behaves_like(model, frostfold.load(tmp_path / "out.pt2"), [(randn(3),)])


@pytest.mark.parametrize("has_weights", [False, True])
def test_diff_finds_one_added_op_in_a_long_graph(tmp_path, has_weights):
    def chain(added_at):
        def forward(m, x):
            for step in range(300):
                x = (x * getattr(m, f"w{step}") if has_weights else x.cos()).sin()
                x = x.relu() if step == added_at else x
            return x

        return Model(forward, **{f"w{step}": torch.ones(1) for step in range(300)})

    difference = frostfold.diff(*(save(tmp_path, chain(at), randn(1), name=str(at)) for at in (None, 77)))
    assert [(line.sign, line.op) for hunk in difference.hunks for line in hunk] == [(" ", "sin"), ("+", "relu")]
