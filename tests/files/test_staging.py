"""Whatever stops a run, the final names hold whole files that belong together."""

import errno
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import frostfold
from frostfold.serialization import destination, writer
from tests.files.tampering import edit
from tests.support import export, posix_only, randn


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def another():
    return export(nn.Linear(64, 64), randn(3, 64))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.pt2", "is the input"),
        ("link.pt2", "is the input"),
        ("mine.pt2", "did not write"),
        ("no/out.pt2", "no folder"),
    ],
)
def test_the_users_own_files_are_never_overwritten(source, name, message):
    save_file({"w": randn(1)}, source.with_name("mine.safetensors"))
    source.with_name("link.pt2").symlink_to(source)
    before = snapshot(source.parent)
    with pytest.raises(frostfold.UnusableInput, match=message):
        frostfold.optimize(source, source.parent / name)
    assert snapshot(source.parent) == before


def test_neither_the_inputs_weights_nor_a_report_replace_an_input(source):
    frostfold.optimize(source, output := source.with_name("out.pt2"), weights="external")
    renamed = output.rename(output.with_suffix(".json"))
    before = snapshot(source.parent)
    for arguments in ({"output": output}, {"report": renamed}):
        with pytest.raises(frostfold.UnusableInput, match="is the input"):
            frostfold.optimize(renamed, **arguments)
    assert snapshot(source.parent) == before


@contextmanager
def full_disk():
    """No file can grow past 4 kB."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    "write",
    [
        lambda source, folder: frostfold.optimize(source, folder / "out.pt2"),
        lambda source, folder: frostfold.optimize(source, folder / "out.pt2", weights="external"),
        lambda source, folder: frostfold.split(source, folder / "halves"),
        lambda source, folder: frostfold.preview(source, report=folder / "report.html"),
    ],
)
def test_a_full_disk_leaves_the_earlier_output(source, write):
    frostfold.optimize(another(), source.with_name("out.pt2"), report=source.with_name("report.html"))
    before = snapshot(source.parent)
    with pytest.raises(frostfold.UnusableInput, match="Cannot write"), full_disk():
        write(source, source.parent)
    assert snapshot(source.parent) == before


def test_a_full_scratch_disk_is_not_blamed_on_the_file(source):
    edit(source, "", bytes, zipfile.ZIP_DEFLATED)
    with pytest.raises(frostfold.UnusableInput, match="TMPDIR"), full_disk():
        frostfold.load(source)


@pytest.fixture
def ctrl_c():
    """A job in the background starts with that signal ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_while_writing_leaves_the_earlier_output(source, monkeypatch, ctrl_c):
    frostfold.optimize(another(), source.with_name("out.pt2"))
    before = snapshot(source.parent)
    monkeypatch.setattr(writer, "_example_bytes", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        frostfold.optimize(source, source.with_name("out.pt2"))
    assert snapshot(source.parent) == before


@posix_only
def test_ctrl_c_between_two_renames_lets_both_finish(source, monkeypatch, ctrl_c):
    def interrupted(path, target, replace=Path.replace):
        replace(path, target)
        if target.suffix == ".pt2":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        frostfold.optimize(source, output := source.with_name("out.pt2"))
    assert sorted(snapshot(source.parent)) == ["model.pt2", "out.pt2", "out.safetensors"]
    assert destination.weights_of(output)


@pytest.mark.parametrize(
    "write", [lambda source, folder: frostfold.optimize(source, folder / "out.pt2"), frostfold.split]
)
def test_stopping_at_any_step_of_the_commit_never_mixes_two_runs(source, tmp_path_factory, write):
    write(source, fresh := tmp_path_factory.mktemp("fresh"))
    earlier, new = another(), snapshot(fresh)
    for last in count():
        write(earlier, folder := tmp_path_factory.mktemp("out"))
        old, steps = snapshot(folder), count()

        def stopping(operation, steps=steps, last=last, folder=folder):
            def step(*paths, **options):
                if paths[-1].parent == folder and next(steps) >= last:
                    raise OSError(errno.EIO, "stopped")
                return operation(*paths, **options)

            return step

        with pytest.MonkeyPatch.context() as patch, suppress(frostfold.UnusableInput):
            patch.setattr(Path, "replace", stopping(Path.replace))
            patch.setattr(Path, "unlink", stopping(Path.unlink))
            write(source, folder)
        left = snapshot(folder)
        assert left.items() <= old.items() or left.items() <= new.items()
        if left == new:
            break
    assert last == 2 * len(new) - 1


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
@posix_only
def test_the_drafts_of_a_killed_run_do_not_pile_up(source, name):
    how = signal.Signals[name]
    script = f"""
import signal
from frostfold.serialization import writer
from frostfold_cli.app import main
writer._example_bytes = lambda _: signal.raise_signal({int(how)})
main()
"""
    assert subprocess.run([sys.executable, "-c", script, "optimize", source]).returncode in (-how, 128 + how)
    left = set(snapshot(source.parent)) - {"model.pt2"}
    assert [name.startswith(".frostfold-") for name in left] == ([True] if how == signal.SIGKILL else [])
    frostfold.optimize(source, source.with_name("out.pt2"))
    assert sorted(snapshot(source.parent)) == ["model.pt2", "out.pt2", "out.safetensors"]


@posix_only
def test_two_runs_onto_one_output_leave_the_pair_of_one(source, monkeypatch):
    """The first waits between its two renames, for as long as the second could get both of its own done."""
    output, second_is_done, is_first = source.with_name("out.pt2"), threading.Event(), iter([True])
    second = ThreadPoolExecutor(1)

    def overtaken(path, target, replace=Path.replace):
        replace(path, target)
        if next(is_first, False):
            second.submit(frostfold.optimize, program, output).add_done_callback(lambda _: second_is_done.set())
            second_is_done.wait(1)

    program = another()
    monkeypatch.setattr(Path, "replace", overtaken)
    frostfold.optimize(source, output)
    second.shutdown()
    assert destination.weights_of(output)
    torch.testing.assert_close(frostfold.load(output).state_dict()["weight"], program.state_dict["weight"])


def test_a_running_draft_is_not_taken_for_an_abandoned_one(source):
    def meanwhile(step):
        if step == "Verifying":
            frostfold.optimize(another(), source.with_name("other.pt2"))

    assert frostfold.optimize(source, source.with_name("out.pt2"), progress=meanwhile).report.verification.passed


def test_embedding_the_weights_takes_the_old_programs_weights_away(source):
    output, weights = source.with_name("out.pt2"), source.with_name("out.safetensors")
    frostfold.optimize(another(), output)
    frostfold.optimize(source, output, weights="embedded")
    assert not weights.exists()
    save_file({"w": randn(1)}, weights)
    frostfold.optimize(source, output, weights="embedded")
    assert weights.exists()
