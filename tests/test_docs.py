"""The reference: its examples run, and its commands, links and rules are those that exist."""

import re

import pytest
from typer.main import get_command

from frostfold.common.options import Options
from frostfold.pipeline.names import known_rules
from frostfold.runtime.engine import regions
from frostfold.runtime.engine.lowering import builder
from frostfold_cli.app import app
from tests import pages

DOCS = pages.ROOT / "docs"
PAGES = sorted([*pages.ROOT.glob("*.md"), *DOCS.rglob("*.md")])


def links(page):
    """The file and the heading that each link within the project leads to."""
    for link, picture in re.findall(r'\]\((?!https?:)(.*?)\)|src="(.*?)"', pages.prose(page)):
        file, _, heading = (link or picture).partition("#")
        yield (page.parent / (file or page.name)).resolve(), heading


def headings(page):
    titles = re.findall(r"^#+ (.*)", pages.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", ["new-weights", "freeze", "fusion", "verification", "writing-a-rule", "writing-a-kernel"]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(regions, "LOWERINGS", lowerings := dict(builder.LOWERINGS))
    monkeypatch.setattr(builder, "LOWERINGS", lowerings)
    assert any("assert" in code for _, code in pages.blocks(f"docs/{page}.md"))
    pages.follow(f"docs/{page}.md")


def test_every_rule_is_documented():
    text = "".join(map(pages.read, PAGES))
    assert [name for name in known_rules(Options()) if f"| `{name}` |" not in text] == []


def test_every_flag_that_is_named_exists():
    commands = get_command(app).commands.values()
    known = {flag for command in commands for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    known |= {"--help", "--version", "--install-completion"}
    # These pages also name the flags of the benchmark scripts.
    about_commands = [page for page in PAGES if "benchmarks." not in pages.read(page).replace("benchmarks.md", "")]
    named = {flag for page in about_commands for flag in re.findall(r"[` ](--[a-z][a-z-]*)", pages.read(page))}
    assert "--precision" in named
    assert named - known == set()


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {file.name}#{heading}"
        for page in PAGES
        for file, heading in links(page)
        if not file.exists() or (heading and heading not in headings(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {file for file, _ in links(DOCS / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - listed == {(DOCS / "README.md").resolve()}
