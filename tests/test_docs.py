import re
from pathlib import Path

import pytest

from frostfold.common.options import Options
from frostfold.pipeline.names import known_rules
from frostfold.runtime.engine import regions
from frostfold.runtime.engine.lowering import builder

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page", ["new-weights", "freeze", "fusion", "verification", "writing-a-rule", "writing-a-kernel"]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(regions, "LOWERINGS", lowerings := dict(builder.LOWERINGS))
    monkeypatch.setattr(builder, "LOWERINGS", lowerings)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert "assert" in "".join(examples)
    exec("\n".join(examples), {})


def test_every_rule_is_documented():
    text = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert [name for name in known_rules(Options()) if f"| `{name}` |" not in text] == []
