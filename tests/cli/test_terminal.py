"""What reaches the streams, whatever they are and however a run ends."""

import gc
import io
import json
import signal
import sys
import threading

import pytest

from frostfold_cli import app, terminal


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


def test_a_long_run_writes_to_a_log(monkeypatch):
    heard = threading.Event()

    class Log(io.StringIO):
        def flush(self):
            if "frostfold: Verifying, after" in self.getvalue():
                heard.set()

    monkeypatch.setattr(sys, "stderr", Log())
    monkeypatch.setattr(terminal, "HEARTBEAT_SECONDS", 0.01)
    with terminal.running(as_json=False, quiet=False) as progress:
        progress("Verifying")
        assert heard.wait(60)


def test_a_crash_exits_three(monkeypatch, capsys):
    for owner, name in ((gc, "set_threshold"), (gc, "freeze"), (signal, "signal")):
        monkeypatch.setattr(owner, name, lambda *_: None)
    monkeypatch.setattr("frostfold.programs", lambda _: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["frostfold", "inspect", "model.pt2", "--json"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="3"):
        app.main()
    printed = capsys.readouterr()
    assert "ZeroDivisionError" in json.loads(printed.out)["error"]
    assert "Traceback" in printed.err
