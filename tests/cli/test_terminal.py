"""Output reaches a stream of any encoding."""

import io
import sys

import pytest

from frostfold_cli import terminal


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("utf-8", "└ é → 层"), ("cp1252", "` é -> \\u5c42"), ("ascii", "` \\xe9 -> \\u5c42")],
)
def test_what_a_stream_cannot_encode_is_spelled_in_ascii(monkeypatch, encoding, expected):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    terminal.tolerate_any_encoding()
    terminal.show(terminal.plain("└ é → 层"))
    terminal.warn(["└ é → 层"])
    printed = [stream.buffer.getvalue().decode(encoding).strip() for stream in (sys.stdout, sys.stderr)]
    assert printed == [expected, f"warning: {expected}"]
