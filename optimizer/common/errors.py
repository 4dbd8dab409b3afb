"""The errors that frostfold raises on purpose. Each message is one line that names the cause."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any


class FrostfoldError(Exception):
    """Base of every error that a user can cure."""


class UnusableInput(FrostfoldError):
    """A file, program or option that frostfold cannot work with."""


class VerificationFailed(FrostfoldError):
    """The optimized program could not be shown to match the original, so it was not written."""

    #: The `Report` of the plan that failed, with its verdict. None if the run did not get that far.
    report: Any = None


class InputRejected(FrostfoldError, ValueError):
    """A loaded program was called with inputs that it was not exported for."""


def first_line(error: BaseException) -> str:
    """The root cause of an error from torch, which wraps causes in pages of context."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def using_scratch_space() -> Iterator[None]:
    """So that a full or missing temporary folder is not taken for a fault of the input or of the output."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOENT):
            raise
        raise UnusableInput(f"Cannot write a scratch file: {error.strerror}. Point TMPDIR at a roomy disk.") from error


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = get_close_matches(typed, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
