"""Windows neither renames nor removes a file that is open or mapped. Here Linux is held to that rule."""

import gc
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import frostfold
from frostfold.files import mapping
from frostfold.pipeline import repair
from frostfold.serialization.reader import read
from frostfold.verification.observations import Mismatch
from frostfold.verification.rounding_judge import RoundingJudge
from tests.support import export, randn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
X = randn(3, 64)


def is_in_use(path, dir_fd=None):
    if dir_fd is not None:
        path = Path(f"/proc/self/fd/{dir_fd}").readlink() / path
    names = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names.add(str(descriptor.readlink()))
    return str(Path(path).resolve()) in names


@pytest.fixture(autouse=True)
def refused(monkeypatch):
    """The files that Windows would have refused to let go."""
    paths = []

    def strict(operation):
        def checked(*given, **options):
            if busy := [path for path in given if is_in_use(path, options.get("dir_fd"))]:
                paths.extend(busy)
                raise PermissionError(f"{busy[0]} is in use")
            operation(*given, **options)

        return checked

    for name in ("replace", "rename", "unlink", "remove"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))
    monkeypatch.setattr(mapping, "MAPPING_LOCKS_FILE", True)
    # A collection that comes by chance would hide a fault, and one over all of torch is slow.
    gc.disable()
    gc.freeze()
    yield paths
    gc.unfreeze()
    gc.enable()
    assert paths == []


def test_mapping_leaves_a_file_where_its_reader_was(source, monkeypatch):
    def rewinding(descriptor, *given, map_file=mmap.mmap, **options):
        os.lseek(descriptor, 0, os.SEEK_SET)
        return map_file(descriptor, *given, **options)

    monkeypatch.setattr(mmap, "mmap", rewinding)
    with source.open("rb") as file:
        start = file.read(10)
        mapping.map_spans(file, {"some": (0, 4)})
        assert start + file.read() == source.read_bytes()


def test_a_file_in_use_is_refused(source, refused):
    for hold in (read, Path.open):
        held = hold(source)
        with pytest.raises(PermissionError):
            source.unlink()
        del held
        gc.collect()
    refused.clear()


@pytest.mark.parametrize("weights", ["both", "external", "embedded"])
def test_an_output_can_be_replaced_while_its_result_and_its_module_live(source, weights):
    output = source.with_name("out.pt2")
    first = frostfold.optimize(source, output, weights="external", report=source.with_name("report.html"))
    modules = [first.program.module(), frostfold.load(output)]
    frostfold.optimize(source, output, weights=weights, report=source.with_name("report.html"))
    torch.testing.assert_close(*(module(X) for module in modules))


def with_checkpoint(source, save, name):
    save({"linear.weight": randn(64, 64), "linear.bias": randn(64)}, source.with_name(name))
    return frostfold.optimize(source, checkpoint=source.with_name(name))


def several(source):
    archive, output = source.with_name("several.pt2"), source.with_name("out.pt2")
    package_pt2(archive, exported_programs={name: export(nn.Linear(4, 4), randn(4)) for name in "ab"})
    return frostfold.optimize(archive, output), frostfold.load_all(output)


CALLS = {
    "optimize": frostfold.optimize,
    "to a file": lambda source: frostfold.optimize(source, source.with_name("out.pt2")),
    "safetensors": lambda source: with_checkpoint(source, save_file, "new.safetensors"),
    "torch.save": lambda source: with_checkpoint(source, torch.save, "new.pt"),
    "load": frostfold.load,
    "several": several,
    "preview": frostfold.preview,
    "inspect": frostfold.inspect,
    "check": lambda source: frostfold.check(source, frozen=True),
    "diff": lambda source: frostfold.diff(source, source),
    "verify": lambda source: frostfold.verify(source, source),
    "why": lambda source: frostfold.why(source, "linear"),
    "bench": lambda source: frostfold.bench(source, seconds=0),
    "fuse": lambda source: frostfold.fuse(source, lambda node: True, "all"),
    "split": frostfold.split,
    "split to files": lambda source: frostfold.split(source, source.with_name("halves")),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_holds_no_file_when_it_returns(source, call):
    result = CALLS[call](source)
    assert [path for path in source.parent.rglob("*") if is_in_use(path)] == [], result


def test_a_draft_that_fails_verification_is_written_again(source, monkeypatch):
    failures, compare = iter([Mismatch]), RoundingJudge.compare

    def failing_once(*given):
        for failure in failures:
            raise failure
        compare(*given)

    monkeypatch.setattr(RoundingJudge, "compare", failing_once)
    monkeypatch.setattr(repair, "_mend", lambda *_: None)
    assert frostfold.optimize(source, source.with_name("out.pt2")).report.verification.passed


@pytest.mark.parametrize(
    ("error", "raised"), [(Mismatch, frostfold.VerificationFailed), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_an_error_during_verification_holds_no_file(source, monkeypatch, error, raised):
    def failing(*_):
        raise error

    monkeypatch.setattr(RoundingJudge, "compare", failing)
    with pytest.raises(raised) as caught:
        frostfold.optimize(source, source.with_name("out.pt2"))
    assert list(source.parent.iterdir()) == [source]
    assert not is_in_use(source), caught
