import re
from pathlib import Path

import pytest

import frostfold
from frostfold import targets
from frostfold.common import options
from frostfold.pipeline import passes
from frostfold.pipeline.pass_manager import pass_names
from frostfold.precision import formats, observers
from frostfold.precision.formats.int8 import Int8
from frostfold.runtime import provider

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(targets, "_TARGETS", dict(targets._TARGETS))
    monkeypatch.setattr(formats, "_FORMATS", dict(formats._FORMATS))
    monkeypatch.setattr(provider, "_registered", {})


def test_the_examples_run_and_what_they_register_takes_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defined = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), defined)
    report = frostfold.preview(
        defined["program"], target="Without-SiLU", skip="spell-out-silu", precision="Coarse-Weights"
    )
    assert "silu" in report.after.ops_by_kind
    assert (
        report.options.items() >= {"target": "without-silu", "precision": "coarse-weights", "max_error": 0.01}.items()
    )


def test_the_page_lists_the_passes_in_order():
    table = PAGE.partition("| Passes |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in re.findall(r"`(.*?)`", row.split("|")[1])]
    assert listed == pass_names(passes.PASSES)


def test_the_help_lists_what_is_registered():
    assert tuple(targets._TARGETS) == options.TARGETS
    assert ("original", *formats._FORMATS, "auto") == options.PRECISIONS
    assert tuple(observers.OBSERVERS) == options.OBSERVERS


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(frostfold.UnusableInput, match="already a target"):
        targets.register_target("CPU", targets.Portable)
    with pytest.raises(frostfold.UnusableInput, match="name of its own"):
        formats.register_format(Int8())
