"""`inspect` reads JSON and `Effects` reads schemas. They must find the same writes."""

import pytest
import torch
import torch.nn.functional as F

import frostfold
from frostfold.analysis.effects import Effects
from frostfold.serialization.exported import from_exported
from tests.support import Model, export, randn


def in_a_region(t):
    with torch.autocast("cpu"):
        return t[0]


def statistics(m, training):
    return F.batch_norm(torch.ones(2, 2).cumsum(0), m.state[0], m.state[1], training=training)


WRITES = {
    "ravel": lambda m: m.state.ravel().add_(1),
    "moveaxis": lambda m: m.state.moveaxis(0, 1).mul_(2),
    "hsplit": lambda m: m.state.hsplit(2)[1].zero_(),
    "dropout": lambda m: F.dropout(m.state, 0.5, False).add_(1),
    "atleast_3d": lambda m: torch.atleast_3d(m.state).add_(1),
    "broadcast": lambda m: torch.broadcast_tensors(torch.ones(2), m.state)[1].add_(1),
    "einsum": lambda m: torch.einsum("ij->ji", m.state).add_(1),
    "idle cast": lambda m: m.state.float().add_(1),
    "region": lambda m: in_a_region(m.state).add_(1),
    "out": lambda m: torch.ops.aten.sin.out(torch.ones(2, 2), out=m.state),
    "statistics": lambda m: statistics(m, training=True),
}
READS = {
    "copy": lambda m: m.state.clone().add_(1),
    "cast": lambda m: m.state.double().add_(1),
    "statistics read": lambda m: statistics(m, training=False),
}


@pytest.mark.parametrize("name", WRITES | READS)
def test_inspect_and_effects_agree(tmp_path, name):
    use = (WRITES | READS)[name]
    exported = export(Model(lambda m, x: x + use(m).sum(), state=torch.rand(2, 2)), randn(2))
    torch.export.save(exported, tmp_path / "model.pt2")
    program = from_exported(exported)
    written = [weight for node, weight in program.weights.items() if node in Effects(program).written]
    assert written == list(frostfold.inspect(tmp_path / "model.pt2").mutated) == (["state"] if name in WRITES else [])
