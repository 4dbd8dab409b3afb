"""Follows a page of the manual as its reader would."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from frostfold_cli.app import app

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and the text of each block of code."""
    return _BLOCK.findall(read(page))


def prose(page):
    return _BLOCK.sub("", read(page))


def commands(code):
    """The arguments of each call of frostfold in a shell script or a workflow."""
    lines = re.findall(r"^\s*(?:- run: )?frostfold (.*)", code.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def save_files(page):
    """Writes each block that opens with `# NAME.py` to that file, and returns the other blocks."""
    others = []
    for language, code in blocks(page):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
        else:
            others.append((language, code))
    return others


def follow(page):
    """Runs the page's Python and its commands in order, in the current folder. Returns the names that it defined."""
    defined = {}
    for language, code in save_files(page):
        if language == "python":
            exec(compile(code, page, "exec"), defined)
            continue
        for arguments in commands(code):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"frostfold {shlex.join(arguments)}\n{result.output}"
    return defined
