import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import frostfold
from frostfold_cli.app import app
from tests.support import assert_close, randn

SOURCE = """
import torch

class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def dynamic():
    layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout())
    return layers, (torch.randn(2, 4),), {}, [{0: torch.export.Dim("rows")}]

def branching():
    return Branching(), torch.randn(2)

def alone():
    return Branching()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    (tmp_path / "my_models.py").write_text(SOURCE)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_a_function_gives_a_program_in_eval_mode(run):
    assert "Wrote out.pt2" in run("export my_models.py:dynamic -o out.pt2").stdout
    x = randn(5, 4)
    assert_close(frostfold.load("out.pt2")(x), torch.tanh(x))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("my_models.py:branching -o out.pt2", "my_models.py:6, `return x if x.sum() > 0 else -x`: Could not guard"),
        ("my_models.py:alone -o out.pt2", "must return (module, args)"),
        ("my_models.py:dynamik -o out.pt2", "Did you mean 'dynamic'"),
        ("my_models.py -o out.pt2", "my_models.py:FUNCTION"),
        ("others.py:dynamic -o out.pt2", "no file others.py"),
        ("my_models.py:dynamic -o out", "*.pt2"),
        ("my_models.py:dynamic -o out.pt2 --task ner", "not for a function"),
    ],
)
def test_a_failure_names_its_cause(run, tmp_path, line, message):
    result = run(f"export {line}")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.glob("out*"))


def test_without_transformers_the_error_says_how_to_install_it():
    code = "import sys, frostfold; sys.modules['transformers'] = None; frostfold.hf"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'transformers>=5.27'" in result.stderr
