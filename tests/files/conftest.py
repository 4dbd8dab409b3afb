import pytest
from torch import nn
from torch.export import Dim

from tests.support import Model, randn, save

pytest.register_assert_rewrite("tests.files.tampering")


@pytest.fixture(scope="session")
def source_bytes(tmp_path_factory):
    model = Model(lambda m, x: m.linear(x) * 2, linear=nn.Linear(64, 64))
    return save(tmp_path_factory.mktemp("source"), model, randn(3, 64), dynamic=[{0: Dim("n")}]).read_bytes()


@pytest.fixture
def source(tmp_path, source_bytes):
    (path := tmp_path / "model.pt2").write_bytes(source_bytes)
    return path
