"""Edits saved archives, and opens them in every way that a user can."""

import json
import zipfile

from typer.testing import CliRunner

import frostfold
from frostfold_cli.app import app

#: These read a program with torch. The others read only its JSON and its bytes.
DECODING = [
    "optimize MODEL",
    "inspect MODEL --show-folded",
    "inspect MODEL --why *",
    "verify MODEL MODEL",
    "check MODEL --frozen",
    "bench MODEL --seconds 0",
    "split MODEL -o OUT",
]
EVERY_COMMAND = [*DECODING, "inspect MODEL", "diff MODEL MODEL", "check MODEL --max-ops 99"]


def edit(path, member, change, compression=zipfile.ZIP_STORED):
    """A change that gives None removes the member."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            if (content := change(content) if name.endswith(member) else content) is not None:
                archive.writestr(name, content)


def add(path, member, content):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/{member}", content)


def edit_text(path, old, new, member="models/model.json"):
    def change(content):
        assert old.encode() in content
        return content.replace(old.encode(), new.encode())

    edit(path, member, change)


def edit_json(path, change, member="models/model.json"):
    def changed(content):
        change(document := json.loads(content))
        return json.dumps(document)

    edit(path, member, changed)


def run(line, path):
    words = [{"MODEL": str(path), "OUT": str(path.with_name("halves"))}.get(word, word) for word in line.split()]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def assert_refused(path, message, commands=EVERY_COMMAND):
    """By each command with one line and exit code 2, and by `load`. Nothing is written."""
    before = sorted(path.parent.iterdir())
    for line in commands:
        result = run(line, path)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1), (line, result.output)
        assert message in result.stderr, line
    try:
        frostfold.load(path)
    except frostfold.UnusableInput as error:
        assert message in str(error)
    else:
        raise AssertionError("load opened it")
    assert sorted(path.parent.iterdir()) == before
