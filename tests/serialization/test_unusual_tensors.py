import pytest
import torch

import frostfold
from tests.support import Model, assert_behaves_like, export, optimized, randn


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot save uint32")
def test_uint32_on_the_way():
    optimized(Model(lambda m, x: x + m.ids.to(torch.uint32).to(torch.float32), ids=torch.arange(3)), randn(3))


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_lazily_conjugated_buffer(tmp_path, target):
    model = Model(
        lambda m, x: (x * m.z).imag + (x * m.w.conj()).imag,
        z=randn(3, dtype=torch.cfloat),
        w=randn(3, dtype=torch.cfloat),
    )
    program = export(model, randn(3))
    model.z = program.state_dict["z"] = model.z.conj()
    frostfold.optimize(program, tmp_path / "out.pt2", target=target, verify=False)
    assert_behaves_like(model, torch.export.load(tmp_path / "out.pt2").module(), [(randn(3),)])
