"""A file that changes under its mapping is noticed."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import frostfold
from frostfold.serialization.reader import read
from tests.support import export, posix_only, randn


@pytest.fixture(scope="module")
def two_outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    for name in "ab":
        frostfold.optimize(export(nn.Linear(4, 4), randn(4)), folder / f"{name}.pt2", weights="external", verify=False)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def program(tmp_path, two_outputs):
    for name, content in two_outputs.items():
        (tmp_path / name).write_bytes(content)
    return read(tmp_path / "a.pt2")


def overwrite(path):
    """As `cp -p` does between two files of one date."""
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the clock is coarse
        with path.open("r+b") as file:
            file.write(path.with_stem("b").read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["a.pt2", "a.safetensors"])
@posix_only
def test_a_file_that_is_overwritten_is_noticed_and_a_copy_in_memory_is_safe(tmp_path, program, name):
    in_memory, before = program.unmapped(), [tensor.clone() for tensor in program.tensors.values()]
    overwrite(tmp_path / name)
    with pytest.raises(frostfold.UnusableInput, match=f"{name} changed while it was in use"):
        program.unmapped()
    torch.testing.assert_close(list(in_memory.unmapped().tensors.values()), before, rtol=0, atol=0)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.with_stem("b").replace(path)])
@posix_only
def test_a_file_that_is_removed_or_replaced_changes_nothing(tmp_path, program, change):
    before = [tensor.clone() for tensor in program.tensors.values()]
    change(tmp_path / "a.safetensors")
    torch.testing.assert_close(list(program.unmapped().tensors.values()), before, rtol=0, atol=0)
