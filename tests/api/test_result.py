"""What an entry point returned never changes its answers when a file does."""

import shutil

import pytest
import torch
from torch import nn

import frostfold
from frostfold.files.mapping import MAPPING_LOCKS_FILE
from tests.support import Model, assert_close, export, posix_only, randn

X = torch.ones(2, 64)


@pytest.fixture(scope="module")
def versions():
    """Two models that differ only in their weights, each with its export."""
    models = [Model(lambda m, x: m.linear(x) * m.gain.exp(), linear=nn.Linear(64, 64), gain=randn(64)) for _ in "ab"]
    return [(model, export(model, X)) for model in models]


def overwrite(folder, other):
    for file in other.iterdir():
        shutil.copyfile(file, folder / file.name)


def replace(folder, other):
    for file in other.iterdir():
        file.replace(folder / file.name)


def remove(folder, other):
    shutil.rmtree(folder)


def truncate(folder, other):
    for file in folder.iterdir():
        file.write_bytes(b"")


@pytest.fixture
def folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


@pytest.mark.parametrize("weights", ["both", "external"])
@pytest.mark.parametrize("change", [replace, remove, overwrite, truncate])
def test_a_written_program(versions, folders, change, weights):
    def written(version, folder):
        return frostfold.optimize(version[1], folder / "out.pt2", weights=weights, verify=False)

    early = written(versions[0], folders[0])
    read_early = early.program
    late = written(versions[0], folders[0])
    written(versions[1], folders[1])
    change(*folders)
    assert_close(read_early.module()(X), versions[0][0](X))
    if change in (replace, remove) and not MAPPING_LOCKS_FILE:
        assert_close(late.program.module()(X), versions[0][0](X))
    else:
        with pytest.raises(frostfold.UnusableInput, match="has changed since it was written"):
            late.program  # noqa: B018


def test_a_program_that_was_read_is_not_mapped_from_its_file(versions, folders):
    first, _ = (frostfold.optimize(v[1], f / "out.pt2", verify=False) for v, f in zip(versions, folders, strict=True))
    program = first.program
    overwrite(*folders)
    assert_close(program.module()(X), versions[0][0](X))


@pytest.fixture
def source(versions, folders):
    for (_, program), folder in zip(versions, folders, strict=True):
        torch.export.save(program, folder / "in.pt2")
    return folders[0] / "in.pt2"


def test_results_in_memory_outlive_their_source(versions, folders, source):
    model, result, halves = versions[0][0], frostfold.optimize(source), frostfold.split(source)
    overwrite(*folders)
    assert_close(result.program.module()(X), model(X))
    values = halves.constant.module()(*(model.state_dict()[entry["name"]] for entry in halves.manifest["weights"]))
    assert_close(halves.main.module()(*values, X), model(X))


@posix_only
def test_observers_go_on_if_their_source_is_replaced(versions, folders, source):
    observed = frostfold.observe(source, max_error=0.1)
    replace(*folders)
    observed(X)
    assert_close(frostfold.convert(observed, inputs=[(X,)]).program.module()(X), versions[0][0](X), tolerance=0.05)


@posix_only
def test_observers_raise_if_their_source_is_overwritten(folders, source):
    observed = frostfold.observe(source)
    observed(X)
    truncate(*folders)
    for step in (lambda: observed(X), lambda: frostfold.convert(observed, inputs=[(X,)])):
        with pytest.raises(frostfold.UnusableInput, match="changed while it was in use"):
            step()
