"""Outputs are made in a hidden folder beside their destination, and take their names only when they are whole."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from frostfold.common.errors import UnusableInput
from frostfold.files.mapping import releasing_files

if sys.platform != "win32":
    import fcntl

_PREFIX, _SUFFIX = ".frostfold-", ".partial"


@contextmanager
def staged_files(
    folder: Path, names: Sequence[str], *, outdated: Sequence[str] = (), create: bool = False
) -> Iterator[Path]:
    """Yields the folder to write these files in. If the block raises, nothing is left and nothing is replaced.

    By the end of the block, the caller must hold no program that was read from a draft.
    """
    try:
        with ExitStack() as stack:
            if create and not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            with _lock(folder):
                _remove_abandoned(folder)
                drafts = Path(stack.enter_context(tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, folder)))
                stack.enter_context(_lock(drafts))
            with releasing_files():
                yield drafts
            for name in names:
                with (drafts / name).open("rb+") as file:
                    os.fsync(file)
            # In a thread of its own, the commit runs to its end: Ctrl-C interrupts only the main thread.
            with ThreadPoolExecutor(1) as uninterrupted:
                uninterrupted.submit(_commit, drafts, folder, names, outdated).result()
    except OSError as error:
        raise UnusableInput(f"Cannot write {folder / names[0]}: {error.strerror or error}.") from error


def _commit(drafts: Path, folder: Path, names: Sequence[str], outdated: Sequence[str]) -> None:
    """Removes the old files other than the first, then renames. So a kill never leaves old and new side by side."""
    with _lock(folder):
        for name in (*names[1:], *outdated):
            (folder / name).unlink(missing_ok=True)
        for name in names:
            (drafts / name).replace(folder / name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_abandoned(folder: Path) -> None:
    """A run that is killed leaves its drafts, and no longer holds their lock."""
    for drafts in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with _lock(drafts, wait=False) as is_ours:
            if is_ours:
                shutil.rmtree(drafts, ignore_errors=True)


@contextmanager
def _lock(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether it was taken. Windows and some network file systems cannot lock a folder."""
    with ExitStack() as stack:
        is_taken = False
        if sys.platform != "win32":
            with suppress(OSError):
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_taken = True
        yield is_taken
