import sys

import pytest

from frostfold import UnusableInput
from frostfold.common.user_modules import import_modules


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_rules", None)


def test_a_file_is_imported_once_however_it_is_named(tmp_path):
    (tmp_path / "own_rules.py").write_text("answer = 42")
    first, *others = import_modules(["own_rules.py", "own_rules", str(tmp_path / "own_rules.py")])
    assert (first.answer, others) == (42, [first, first])


def test_a_file_is_never_passed_over_for_another_module_of_its_name(tmp_path):
    for file in ("a/own_rules.py", "b/own_rules.py", "json.py", "sys.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    for names in (["a/own_rules.py", "b/own_rules.py"], "json.py", "sys.py"):
        with pytest.raises(UnusableInput, match="another module is called"):
            import_modules(names)
    with pytest.raises(UnusableInput, match=r"no file pickle\.py"):
        import_modules("pickle.py")


def test_an_error_in_a_module_is_one_line(tmp_path):
    (tmp_path / "own_rules.py").write_text("raise KeyError('no such rule')")
    with pytest.raises(UnusableInput, match=r"^Importing own_rules failed: 'no such rule'$"):
        import_modules("own_rules.py")
