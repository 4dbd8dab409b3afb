"""Fills in the Markdown and HTML templates. Every value is escaped unless a template says otherwise."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from frostfold.common.sizes import format_size
from frostfold.common.version import VERSION
from frostfold.report import digest, recipes, speed
from frostfold.report.drawing import draw
from frostfold.report.records import Report

# With `@` and `#` left alone, GitHub would notify people and link issues.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~!$@#]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def render(report: Report, suffix: str, title: str) -> str:
    is_html = suffix == ".html"
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=is_html,
        finalize=_html_text if is_html else _markdown_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"size": format_size, "code": _code, "breakable": _breakable}
    # Layers repeat, so each distinct picture is drawn once.
    rewrites = digest.rewrite_groups(report) if is_html else []
    scenes = dict.fromkeys(scene for group in rewrites for scene in group[0].scenes)
    return environment.get_template(f"report{suffix}").render(
        report=report,
        title=title,
        version=VERSION,
        digest=digest,
        speed=speed,
        rewrites=rewrites,
        tree=recipes.tree,
        pictures={scene: draw(scene, number) for number, scene in enumerate(scenes)},
    )


def _html_text(value: object) -> object:
    return value if isinstance(value, Markup) else digest.printable(value)


def _breakable(name: str) -> Markup:
    """A dotted name that a browser may break after its dots."""
    return Markup(".<wbr>").join(digest.printable(name).split("."))


def _markdown_text(value: object) -> str:
    return value if isinstance(value, Markup) else _MARKDOWN_SYNTAX.sub(r"\\\g<0>", digest.printable(value))


def _code(value: object) -> Markup:
    """A Markdown code span for a table cell, fenced with more backticks than it holds."""
    text = digest.printable(value).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return Markup(f"{fence}{padding}{text}{padding}{fence}" if text else "")
