"""Draws the README's picture from what the command prints: `python docs/render_report.py MODEL.pt2 OUT.svg`."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text


def main(model: Path, picture: Path) -> None:
    command = [Path(sys.executable).with_name("frostfold"), "optimize", model.name]
    environment = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": "80"}
    printed = subprocess.check_output(command, cwd=model.parent, env=environment, stderr=subprocess.DEVNULL, text=True)
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(printed.rstrip()))
    svg = console.export_svg(title=f"frostfold optimize {model.name}", theme=MONOKAI, unique_id="report")
    # An image may not fetch fonts, so the rules that name them are dead weight.
    picture.write_text(re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
