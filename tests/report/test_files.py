import re
import shutil
import subprocess
from dataclasses import fields, is_dataclass, replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from torch import nn

import frostfold
from frostfold.report import records
from tests.support import Model, batch_norm, conv, cube, save

ROOT = Path(__file__).parents[2]
AWKWARD = "<img src=x>|`*a*`[b](c)&amp"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path):
    layers = {AWKWARD: conv(), "norm": batch_norm(), "drop": nn.Dropout()}
    model = Model(lambda m, x: m.drop(m.norm(getattr(m, AWKWARD)(x))).relu(), **layers)
    return frostfold.optimize(save(tmp_path, model, cube()), tmp_path / "out.pt2", verify=False).report


def written(report, path):
    frostfold.write_report(report, path)
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("suffix", [".json", ".md", ".html"])
def test_no_absolute_path_is_written(report, tmp_path, suffix):
    text = written(report, tmp_path / f"report{suffix}")
    assert "out.pt2" in text
    assert not any(part in text for part in (str(tmp_path), str(ROOT), "site-packages"))


@pytest.mark.parametrize("suffix", [".md", ".html"])
def test_names_from_a_model_stay_text(report, tmp_path, suffix):
    text = written(replace(report, warnings=[f"about {AWKWARD}\x1b"]), tmp_path / f"report{suffix}")
    page = Page(MarkdownIt().enable("table").render(text) if suffix == ".md" else text)
    assert f"{AWKWARD}.weight_folded" in page.text
    assert rf"about {AWKWARD}\x1b" in page.text
    assert {"img", "a", "em"}.isdisjoint(tag for tag, _ in page.tags)


def test_the_page_needs_nothing_but_itself(report, tmp_path):
    page = Page(written(report, tmp_path / "report.html"))
    links = [attributes[key] for _, attributes in page.tags for key in ("href", "src") if key in attributes]
    assert len(links) == 2 * len(report.rewrites)
    assert set(links) <= {f"#{attributes.get('id')}" for _, attributes in page.tags}


def test_a_rewrite_is_pictured_before_and_after(report):
    before, after = next(rewrite.scenes for rewrite in report.rewrites if rewrite.rule == "fold-affine")
    assert [step.label for step in before if step.role == "removed"] == ["conv2d", "batch_norm"]
    assert (after[-1].label, after[-1].role) == ("relu", "kept")
    assert [(after[at].label, after[at].role) for at in after[-1].inputs] == [("conv2d", "added")]


def test_every_field_of_the_schema_is_documented():
    rows = dict(re.findall(r"^\| (\w+) \| (.*) \|$", (ROOT / "docs/json.md").read_text(), re.MULTILINE))
    for record in filter(is_dataclass, vars(records).values()):
        documented = " ".join(rows[kind.__name__] for kind in record.__mro__[:-1])
        assert [part.name for part in fields(record) if part.repr and f"`{part.name}`" not in documented] == []


@pytest.mark.browser
def test_search_and_pictures_work_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.fail("Chromium is not on the PATH.")
    user = """<script>
        const visible = () => [...document.querySelectorAll("#rewrites details")].filter((row) => row.offsetHeight);
        const type = (words) => { search.value = words; search.dispatchEvent(new Event("input")); };
        const seen = [visible().length];
        type("AFFINE norm"); seen.push(visible().length);
        visible()[0].open = true; seen.push(visible()[0].querySelector("use").getBBox().height > 50);
        type("no such thing"); seen.push(visible().length);
        type(""); document.querySelector("button[value=eval-dropout]").click(); seen.push(visible()[0].dataset.rule);
        document.title = seen.join(" ");
    </script>"""
    path = tmp_path / "report.html"
    path.write_text(written(report, path) + user, encoding="utf-8")
    command = [browser, "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom", path.as_uri()]
    assert "<title>2 1 true 0 eval-dropout</title>" in subprocess.check_output(command, text=True, timeout=120)
