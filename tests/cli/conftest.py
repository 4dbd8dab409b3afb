import pytest
import torch
from typer.testing import CliRunner

from frostfold_cli.app import app
from sample_models import build


@pytest.fixture(scope="session")
def demo_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.pt2"
    torch.export.save(build("demo").export(), path)
    return path.read_bytes()


@pytest.fixture
def run(tmp_path, monkeypatch, demo_bytes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "demo.pt2").write_bytes(demo_bytes)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)
